//! What the C files define.

use ngx_evcore::nginx::ngx_evcore_host_t;
use ngx_evcore::nginx::sys::*;

unsafe extern "C" {
    pub static mut ngx_current_msec: usize;
    pub static mut ngx_event_timer_rbtree: ngx_rbtree_t;
    pub static mut ngx_event_timer_alarm: i32;
    pub static mut ngx_timer_resolution: usize;
    pub static mut ngx_quit: i32;
    pub static mut sim_quit_signalled: i32;
    pub static mut ngx_exiting: usize;
    pub static mut ngx_use_accept_mutex: usize;
    pub static mut ngx_accept_mutex_held: usize;
    pub static mut ngx_accept_mutex_delay: usize;
    pub static mut ngx_accept_disabled: isize;
    pub static mut ngx_posted_events: ngx_queue_t;
    pub static mut ngx_posted_accept_events: ngx_queue_t;
    pub static mut ngx_posted_next_events: ngx_queue_t;
    pub static mut sim_delayed_events: ngx_queue_t;
    pub static mut sim_always_posts: usize;
    pub static mut sim_event_flags: usize;
    pub static mut nevents: usize;

    pub fn sim_host() -> *mut ngx_evcore_host_t;
    pub fn sim_load_as_module();
    pub fn prebuilt_add_timer(ev: *mut ngx_event_t, timer: usize);
    pub fn prebuilt_del_timer(ev: *mut ngx_event_t);

    pub fn stock_timer_init(log: *mut ngx_log_t) -> isize;
    pub fn stock_add_timer(ev: *mut ngx_event_t, timer: usize);
    pub fn stock_del_timer(ev: *mut ngx_event_t);
    pub fn stock_find_timer() -> usize;
    pub fn stock_expire_timers();
    pub fn stock_no_timers_left() -> isize;
    pub fn stock_post_event(ev: *mut ngx_event_t, queue: *mut ngx_queue_t);
    pub fn stock_delete_posted_event(ev: *mut ngx_event_t);
    pub fn stock_process_posted(cycle: *mut ngx_cycle_t, queue: *mut ngx_queue_t);
    pub fn stock_move_posted_next(cycle: *mut ngx_cycle_t);
    pub fn stock_process_events_and_timers(cycle: *mut ngx_cycle_t);
}
