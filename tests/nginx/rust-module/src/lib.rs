//! Each worker sleeps three times for 50 ms, and then for an hour.

use std::time::Duration;

use ngx::async_::{sleep, spawn};
use ngx::ffi::*;
use ngx::{log::ngx_cycle_log, ngx_log_error, ngx_modules, ngx_string};

static mut CONTEXT: ngx_core_module_t =
    ngx_core_module_t { name: ngx_string!("sleeper"), create_conf: None, init_conf: None };

ngx_modules!(ngx_sleeper_module);

#[allow(non_upper_case_globals)]
pub static mut ngx_sleeper_module: ngx_module_t = ngx_module_t {
    ctx: (&raw mut CONTEXT).cast(),
    type_: NGX_CORE_MODULE as _,
    init_process: Some(init_process),
    ..ngx_module_t::default()
};

extern "C" fn init_process(_: *mut ngx_cycle_t) -> ngx_int_t {
    spawn(async {
        for round in 1..=3 {
            sleep(Duration::from_millis(50)).await;
            ngx_log_error!(NGX_LOG_NOTICE, ngx_cycle_log().as_ptr(), "rust module woke {round}");
        }
        sleep(Duration::from_secs(3600)).await;
    })
    .detach();
    NGX_OK as ngx_int_t
}
