//! The rules of prompt scheduling, on a simulated clock.

mod full_length;
mod lanes;
mod listeners;
mod order;
mod shutdown;
mod ticks;
mod valve;

mod prelude {
    pub use std::cell::{Cell, RefCell};
    pub use std::rc::Rc;

    pub use evcore_testhost::kernel::{self, arrive, send, work};
    pub use evcore_testhost::story::*;
    pub use evcore_testhost::*;
    pub use ngx_evcore::exports::{
        NGX_EVCORE_TIMER_PACING as PACING, NGX_EVCORE_TIMER_TIMEOUT as TIMEOUT,
    };
}
