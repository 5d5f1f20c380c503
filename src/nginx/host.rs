//! The table through which the library reaches its host. It imports no nginx symbol.
#![allow(non_camel_case_types)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int};

use super::layout::{self, ngx_evcore_field_t};
use super::log::{EMERG, log};
use super::sys::*;
use super::{Global, LoopHost, Msec, ngx_evcore_loop_t};

/// What the timers need from the program that hosts them. Every address must stay valid for
/// the life of the process. `ngx_evcore_describe_host()` fills in all but `log` and `event_loop`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ngx_evcore_host_t {
    /// `NGX_EVCORE_VERSION`. This field and the next stay first in every version.
    pub version: *const c_char,
    /// Writes one line. A null `log` means the process's own.
    pub log: Option<
        unsafe extern "C" fn(
            level: ngx_uint_t,
            log: *mut ngx_log_t,
            err: c_int,
            text: *const u8,
            len: usize,
        ),
    >,
    /// The layouts, as the host's compiler sees them.
    pub fields: *const ngx_evcore_field_t,
    /// How many there are.
    pub nfields: usize,
    /// `&ngx_current_msec`
    pub current_msec: *const ngx_msec_t,
    /// `&ngx_event_timer_rbtree`
    pub timer_tree: *mut ngx_rbtree_t,
    /// `ngx_rbtree_insert`
    pub tree_insert:
        Option<unsafe extern "C" fn(tree: *mut ngx_rbtree_t, node: *mut ngx_rbtree_node_t)>,
    /// `ngx_rbtree_delete`
    pub tree_delete:
        Option<unsafe extern "C" fn(tree: *mut ngx_rbtree_t, node: *mut ngx_rbtree_node_t)>,
    /// `ngx_rbtree_next`
    pub tree_next: Option<
        unsafe extern "C" fn(
            tree: *mut ngx_rbtree_t,
            node: *mut ngx_rbtree_node_t,
        ) -> *mut ngx_rbtree_node_t,
    >,
    /// `ngx_rbtree_insert_timer_value`
    pub tree_place: ngx_rbtree_insert_pt,
    /// The rest of nginx; null in a program that hosts only the timers.
    pub event_loop: *const ngx_evcore_loop_t,
}

pub type Host = ngx_evcore_host_t;

/// The clock until a host is attached.
static NO_CLOCK: Msec = 0;

static HOST: Global<UnsafeCell<Host>> = Global(UnsafeCell::new(Host {
    current_msec: &NO_CLOCK,
    // SAFETY: every field is an integer, a raw pointer or an optional function.
    ..unsafe { std::mem::zeroed() }
}));

#[inline]
pub fn host() -> Host {
    // SAFETY: only `attach` writes it, on this same thread.
    unsafe { *HOST.get() }
}

/// Checks the table and keeps a copy, or logs why it cannot be used.
///
/// # Safety
///
/// `table` starts as every version's does. If it is of this version, it is as documented.
pub unsafe fn attach(table: *const Host) -> bool {
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    // SAFETY: the caller's promise covers the first two fields; no reference to `HOST` exists.
    let version = unsafe {
        (*HOST.get()).log = (*table).log;
        CStr::from_ptr((*table).version).to_string_lossy()
    };
    let problem = if version == VERSION {
        // SAFETY: the table is of this version, so the caller's promise covers all of it.
        unsafe { problem_with(&*table) }
    } else {
        Some(format!("nginx was built for version {version} and the library is {VERSION}"))
    };
    match &problem {
        Some(problem) => log!(
            EMERG,
            "libngx_evcore.so was built for another nginx: {problem}; to rebuild it, run \
             \"./configure --with-evcore=DIR\" and \"make\" in this nginx's source tree"
        ),
        // SAFETY: as above.
        None => unsafe { *HOST.get() = *table },
    }
    problem.is_none()
}

/// # Safety
///
/// `fields` is null or points at `nfields` fields, each named by a C string.
unsafe fn problem_with(table: &Host) -> Option<String> {
    let required = [
        ("fields", !table.fields.is_null()),
        ("current_msec", !table.current_msec.is_null()),
        ("timer_tree", !table.timer_tree.is_null()),
        ("tree_insert", table.tree_insert.is_some()),
        ("tree_delete", table.tree_delete.is_some()),
        ("tree_next", table.tree_next.is_some()),
        ("tree_place", table.tree_place.is_some()),
    ];
    match required.iter().find(|(_, given)| !given) {
        Some((name, _)) => Some(format!("the host table has no {name}")),
        // SAFETY: the caller's promise.
        None => unsafe {
            layout::first_difference(std::slice::from_raw_parts(table.fields, table.nfields))
        },
    }
}

impl Host {
    /// nginx's cached clock.
    #[inline]
    pub(crate) fn now(self) -> Msec {
        // SAFETY: it points at `NO_CLOCK` or at the host's clock, which is volatile in C.
        unsafe { self.current_msec.read_volatile() }
    }

    #[inline]
    pub(crate) fn event_loop(self) -> LoopHost {
        // SAFETY: `attach` was promised null or a table that lives as long as the process.
        LoopHost(unsafe { self.event_loop.as_ref() }.expect("the host table has no event loop"))
    }
}
