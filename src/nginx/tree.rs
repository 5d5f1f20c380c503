//! `ngx_event_timer_rbtree`, which nginx's own code keeps.
//!
//! `ngx_rbtree_insert` calls the tree's `insert` function unless the tree is empty. That call is
//! how the store hears of timers that stock's inline code arms, so the tree always holds one
//! event of ours, the placeholder, which is never due.

use std::cell::{Cell, UnsafeCell};
use std::iter::successors;
use std::mem::{offset_of, zeroed};
use std::ptr::null_mut;

use super::sys::*;
use super::{Cycle, Event, Msec, Node, Queue, Sentinel, host};

/// What `ngx_rbtree_insert` calls to find a node's place.
pub type InsertHook = unsafe extern "C" fn(
    root: *mut ngx_rbtree_node_t,
    node: *mut ngx_rbtree_node_t,
    sentinel: *mut ngx_rbtree_node_t,
);

/// No red-black tree that fits in memory is deeper than this.
const MAX_DEPTH: usize = 128;

pub struct Tree {
    sentinel: Cell<*mut ngx_rbtree_node_t>,
    hook: Cell<Option<InsertHook>>,
    /// The sentinel where nginx's timer code, which has its own, is not compiled in.
    own_sentinel: UnsafeCell<ngx_rbtree_node_t>,
    /// A black node in no tree, for nginx's code to read and write in place of a neighbour.
    scratch: UnsafeCell<ngx_rbtree_node_t>,
    placeholder: UnsafeCell<ngx_event_t>,
    /// The placeholder's `data`, from which debug lines read a descriptor.
    no_connection: UnsafeCell<ngx_connection_t>,
    hidden_root: Cell<*mut ngx_rbtree_node_t>,
}

impl Tree {
    pub const fn new() -> Tree {
        // SAFETY: it holds only integers, pointers and optional functions.
        unsafe { zeroed() }
    }

    pub fn set_hook(&self, hook: InsertHook) {
        self.hook.set(Some(hook));
    }

    /// Leaves only the placeholder in the tree, without touching the timers that were there.
    pub fn reset(&'static self, never: Msec) {
        let (tree, placeholder) = (host().timer_tree, self.placeholder.get());
        // SAFETY: `attach` was promised a live tree, and all else that is written is ours.
        unsafe {
            let given = (*tree).sentinel;
            let sentinel = if given.is_null() { self.own_sentinel.get() } else { given };
            self.sentinel.set(sentinel);
            (*placeholder).handler = Some(Tree::show);
            (*placeholder).data = self.no_connection.get().cast();
            (*placeholder).timer =
                ngx_rbtree_node_t { key: never, left: sentinel, right: sentinel, ..zeroed() };
            *tree = ngx_rbtree_t {
                root: self.placeholder().timer().0,
                sentinel,
                insert: self.hook.get(),
            };
        }
        self.placeholder().set_timer_set(true);
        self.placeholder().set_cancelable(true);
    }

    pub fn placeholder(&'static self) -> Event {
        Event(self.placeholder.get())
    }

    /// Modules that walk the tree expect each event to have a log.
    pub fn set_log(&self, cycle: Cycle) {
        // SAFETY: the placeholder is ours, and a `Cycle` is live.
        unsafe { (*self.placeholder.get()).log = (*cycle.0).log }
    }

    #[inline]
    pub fn sentinel(&self) -> Sentinel {
        Sentinel(self.sentinel.get())
    }

    /// False once nginx's own `ngx_event_timer_init` has run again.
    #[inline]
    pub fn is_hooked(&self) -> bool {
        let address = |hook: Option<InsertHook>| hook.map(|hook| hook as usize);
        // SAFETY: `attach` was promised a live tree.
        address(unsafe { (*host().timer_tree).insert }) == address(self.hook.get())
    }

    /// Gives a red node links with which `ngx_rbtree_insert` and `ngx_rbtree_delete` do nothing.
    #[inline]
    pub fn link_nowhere(&self, node: Node) {
        // SAFETY: a `Node` is live, and Rust holds no reference to it.
        unsafe {
            (*node.0).left = self.sentinel.get();
            (*node.0).right = self.scratch.get();
            (*node.0).parent = self.scratch.get();
        }
    }

    /// Adds a node. Inside the hook, `ngx_rbtree_insert` itself goes on to balance the tree.
    ///
    /// # Safety
    ///
    /// The tree has been reset, and the node is in no list and no tree. It stays live until it is
    /// deleted.
    pub unsafe fn insert(&self, node: Node, is_in_hook: bool) {
        let place = host().tree_place.expect("checked by attach");
        let insert = host().tree_insert.expect("checked by attach");
        // SAFETY: the caller's promise.
        self.on_copy(|tree| unsafe {
            if is_in_hook { place(tree.root, node.0, tree.sentinel) } else { insert(tree, node.0) }
        });
    }

    /// # Safety
    ///
    /// The node is in this tree.
    pub unsafe fn delete(&self, node: Node) {
        let delete = host().tree_delete.expect("checked by attach");
        // SAFETY: the caller's promise.
        self.on_copy(|tree| unsafe { delete(tree, node.0) });
    }

    /// The timers in order, and the placeholder after them.
    ///
    /// # Safety
    ///
    /// The tree is initialised, and does not change while the iterator is used.
    pub unsafe fn iter(&self) -> impl Iterator<Item = Node> {
        let (tree, next) = (host().timer_tree, host().tree_next.expect("checked by attach"));
        // SAFETY: the caller's promise; the nodes of a tree are live.
        unsafe {
            let is_node =
                move |node: &*mut ngx_rbtree_node_t| *node != (*tree).sentinel && !node.is_null();
            let root = Some((*tree).root).filter(is_node);
            let first = successors(root, |&node| Some((*node).left).filter(is_node)).last();
            successors(first, move |&node| Some(next(tree, node)).filter(is_node)).map(Node)
        }
    }

    /// Whether a node hangs from this root, and not from one since reset.
    pub fn contains(&self, node: Node) -> bool {
        let mut node = node.0;
        // SAFETY: a node with a `left` has the links that a list or a tree gave it. Those lead to
        // armed timers and to lists' heads, which are live.
        unsafe {
            for _ in 0..MAX_DEPTH {
                if node == (*host().timer_tree).root {
                    return true;
                }
                let parent = (*node).parent;
                if (*node).left.is_null() || parent.is_null() {
                    break;
                }
                if (*parent).left != node && (*parent).right != node {
                    break;
                }
                node = parent;
            }
        }
        false
    }

    /// Makes the tree look empty until `queue` is next run. An unpatched nginx fires the timers
    /// that it finds due and then runs its posted events, so this keeps it from firing any.
    pub fn hide_until_posted(&'static self, queue: Queue) {
        // SAFETY: `attach` was promised a live tree.
        let root = unsafe { (&raw mut (*host().timer_tree).root).replace(self.sentinel.get()) };
        self.hidden_root.set(root);
        queue.post(self.placeholder());
    }

    /// The placeholder's handler. As a timer it is never due.
    unsafe extern "C" fn show(placeholder: *mut ngx_event_t) {
        // SAFETY: only a tree's own placeholder has this handler, and `attach` was promised a live
        // tree of nginx's.
        unsafe {
            let this = &*placeholder.byte_sub(offset_of!(Tree, placeholder)).cast::<Tree>();
            let root = this.hidden_root.replace(null_mut());
            if !root.is_null() {
                (*host().timer_tree).root = root;
            }
        }
    }

    /// The hook, and the patch, would send a change of the tree itself back to the store.
    fn on_copy(&self, change: impl FnOnce(&mut ngx_rbtree_t)) {
        // SAFETY: `attach` was promised a live tree.
        let mut copy = ngx_rbtree_t { insert: host().tree_place, ..unsafe { *host().timer_tree } };
        change(&mut copy);
        // SAFETY: as above.
        unsafe { (*host().timer_tree).root = copy.root }
    }
}
