//! The C interface. cbindgen makes `include/ngx_evcore.h` from these files and their comments.
//!
//! A panic aborts the process, after a line in the error log, so none crosses into C.
#![allow(non_camel_case_types)]

mod hosting;
mod modules;
#[cfg(feature = "patched")]
mod replaced;
mod stalls;
mod status;

pub use hosting::*;
pub use modules::*;
#[cfg(feature = "patched")]
pub use replaced::*;
pub use stalls::*;
pub use status::*;
