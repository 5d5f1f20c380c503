//! A drop-in timer store and event loop for nginx.
//!
//! Dependencies point one way: [`exports`], then `event_loop`, then `timers` and `observe`, then
//! [`nginx`]. `docs/architecture.md` has the map.
//!
//! # Access rules
//!
//! Like the C that it replaces, the library belongs to the one thread that runs the event loop.
//! Its state is global and made of `Cell`s, and no `RefCell` borrow is held across a call into
//! a handler, because any handler may call straight back in.

mod event_loop;
pub mod exports;
pub mod nginx;
mod observe;
mod timers;
