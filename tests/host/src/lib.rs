//! A simulated nginx: a clock, a kernel, connections and events, run by the library or by
//! nginx's own C. There is one simulation in a process at a time, and its thread owns it.

mod c;
mod connections;
pub mod dice;
pub mod differential;
mod events;
pub mod invariants;
pub mod kernel;
mod process;
pub mod story;

pub use connections::*;
pub use events::*;
pub use process::*;
