//! A drop-in timer store and event loop for nginx.
//!
//! Dependencies point one way: [`exports`], then `worker`, then `scheduler`, `timers`, `balance`
//! and `observe`, then [`nginx`]. `docs/architecture.md` has the map.
//!
//! # Access rules
//!
//! Like the C that it replaces, the library belongs to the one thread that runs the event loop.
//! One static, the worker, owns its state.

mod balance;
pub mod exports;
pub mod nginx;
mod observe;
mod scheduler;
mod timers;
mod worker;
