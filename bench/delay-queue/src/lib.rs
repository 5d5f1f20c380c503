//! The functions that `bench/timers/tokio.h` declares. The driver has one thread.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::time::{DelayQueue, delay_queue::Key};

/// The time is cached between ticks, as every other store's is.
struct Store {
    queue: DelayQueue<()>,
    now: Instant,
}

static mut STORE: *mut Store = std::ptr::null_mut();

const _: () = assert!(size_of::<Key>() == 8);

fn store() -> &'static mut Store {
    // SAFETY: the driver calls `store_timers` first, and no two of these references overlap.
    unsafe { &mut *STORE }
}

fn deadline(delay: u32) -> Instant {
    store().now + Duration::from_millis(delay.into())
}

#[unsafe(no_mangle)]
extern "C" fn store_run(measure: extern "C" fn()) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { measure() });
}

#[unsafe(no_mangle)]
extern "C" fn store_timers(count: usize, _owner: *const c_char) -> *mut MaybeUninit<Key> {
    let store = Store { queue: DelayQueue::with_capacity(count), now: Instant::now() };
    // SAFETY: there is one thread.
    unsafe { STORE = Box::leak(Box::new(store)) };
    Box::leak(Box::<[Key]>::new_uninit_slice(count)).as_mut_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn store_tick() {
    store().now = Instant::now();
}

#[unsafe(no_mangle)]
extern "C" fn store_arm(timer: &mut MaybeUninit<Key>, delay: u32) {
    let deadline = deadline(delay);
    timer.write(store().queue.insert_at((), deadline));
}

#[unsafe(no_mangle)]
extern "C" fn store_rearm(timer: &Key, delay: u32) {
    let deadline = deadline(delay);
    store().queue.reset_at(timer, deadline);
}

#[unsafe(no_mangle)]
extern "C" fn store_cancel(timer: &Key) {
    store().queue.remove(timer);
}
