//! The check that the host's compiler and ours see the same structures.

use std::ffi::{CStr, c_char};
use std::mem::{MaybeUninit, offset_of};

use super::sys::*;

/// One fact about nginx's layouts, as the host's compiler sees it. `ngx_evcore_host.h` lists them.
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct ngx_evcore_field_t {
    /// `type.field`, a type alone for its size, or a configuration macro.
    pub name: *const c_char,
    /// Where the field starts, in bits.
    pub offset: usize,
    /// The size in bits, or the macro's value.
    pub size: usize,
}

type Fact = (&'static str, usize, usize);

fn bits_of<T, F>(_field: fn(&T) -> &F) -> usize {
    8 * size_of::<F>()
}

/// The position of the one bit that `set` sets.
fn position<T>(set: unsafe fn(*mut T, u32)) -> usize {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: `set` is a bit-field setter, which touches only the zeroed value, and no typed
    // write has left any of its bytes uninitialised.
    let bytes = unsafe {
        set(value.as_mut_ptr(), 1);
        std::slice::from_raw_parts(value.as_ptr().cast::<u8>(), size_of::<T>())
    };
    let byte = bytes.iter().position(|&byte| byte != 0).unwrap_or(0);
    8 * byte + bytes[byte].trailing_zeros() as usize
}

macro_rules! facts {
    ($($type:ident { $($field:ident),* } { $($flag:ident: $set:ident),* })*) => {[$(
        $((
            concat!(stringify!($type), ".", stringify!($field)).trim_end_matches('_'),
            8 * offset_of!($type, $field),
            bits_of(|value: &$type| &value.$field),
        ),)*
        $((concat!(stringify!($type), ".", stringify!($flag)), position($type::$set), 1),)*
        (stringify!($type), 0, 8 * size_of::<$type>()),
    )*]};
}

/// Everything that the library reads or writes.
fn ours() -> impl Iterator<Item = Fact> {
    let layouts = facts! {
        ngx_queue_t { prev, next } {}
        ngx_rbtree_node_t { key, left, right, parent, color, data } {}
        ngx_rbtree_t { root, sentinel, insert } {}
        ngx_event_t { data, available, handler, log, timer, queue } {
            write: set_write_raw, accept: set_accept_raw, instance: set_instance_raw,
            active: set_active_raw, ready: set_ready_raw, complete: set_complete_raw,
            timedout: set_timedout_raw, timer_set: set_timer_set_raw, delayed: set_delayed_raw,
            pending_eof: set_pending_eof_raw, posted: set_posted_raw,
            cancelable: set_cancelable_raw
        }
        ngx_connection_t {
            read, write, fd, listening, sent, pool, queue, number, requests
        } { idle: set_idle_raw }
        ngx_listening_t {
            fd, addr_text, type_, backlog, connection, worker
        } { reuseport: set_reuseport_raw }
        ngx_cycle_t {
            log, free_connections, free_connection_n, reusable_connections_n,
            listening, connection_n, connections, read_events, write_events
        } {}
        ngx_log_t { log_level, file, connection, writer, next } {}
        ngx_open_file_t { fd, name } {}
        ngx_pool_data_t { end, next } {}
        ngx_pool_large_t { next, alloc } {}
        ngx_pool_t { d, large } {}
    };
    let options = [("NGX_DEBUG", cfg!(ngx_debug)), ("NGX_THREADS", cfg!(ngx_threads))];
    layouts.into_iter().chain(options.map(|(name, on)| (name, 0, on.into())))
}

/// Describes the first difference from the host's view, if there is one.
///
/// # Safety
///
/// Each name is a C string.
pub unsafe fn first_difference(theirs: &[ngx_evcore_field_t]) -> Option<String> {
    ours().find_map(|(name, offset, size)| {
        let is_named = |f: &&ngx_evcore_field_t| {
            // SAFETY: the caller's promise.
            unsafe { CStr::from_ptr(f.name) }.to_bytes() == name.as_bytes()
        };
        let Some(theirs) = theirs.iter().find(is_named) else {
            return Some(format!("nginx does not describe {name}"));
        };
        let describe = |offset: usize, size: usize| match name {
            _ if name.starts_with("NGX_") => size.to_string(),
            _ if !name.contains('.') => format!("{} bytes", size / 8),
            _ if size == 1 => format!("bit {offset}"),
            _ => format!("{} bytes at offset {}", size / 8, offset / 8),
        };
        ((theirs.offset, theirs.size) != (offset, size)).then(|| {
            let (there, here) = (describe(theirs.offset, theirs.size), describe(offset, size));
            format!("{name} is {there} in nginx and {here} in the library")
        })
    })
}
