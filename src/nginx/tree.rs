//! A red-black tree of timers, kept by nginx's own code.

use std::cell::UnsafeCell;
use std::mem::zeroed;

use super::sys::{ngx_rbtree_node_t, ngx_rbtree_t};
use super::{Node, host};

/// The patch routes operations on `ngx_event_timer_rbtree` to the library, so the real work is
/// done on this twin, and the exported tree is given its root after every change.
pub struct Rbtree {
    tree: UnsafeCell<ngx_rbtree_t>,
    sentinel: UnsafeCell<ngx_rbtree_node_t>,
}

impl Rbtree {
    pub const fn new() -> Rbtree {
        // SAFETY: both hold only integers, pointers and an optional function.
        unsafe { zeroed() }
    }

    /// Makes the tree empty without touching its nodes.
    pub fn reset(&'static self) {
        let sentinel = self.sentinel.get();
        let empty = ngx_rbtree_t { root: sentinel, sentinel, insert: host().tree_place };
        // SAFETY: the twin is ours, and `attach` was promised a live exported tree.
        unsafe {
            *self.tree.get() = empty;
            *host().timer_tree = empty;
        }
    }

    pub fn insert(&self, node: Node) {
        let insert = host().tree_insert.expect("checked by attach");
        // SAFETY: the tree is initialised, and the node is live and in no tree.
        unsafe { insert(self.tree.get(), node.0) };
        self.publish();
    }

    pub fn delete(&self, node: Node) {
        let delete = host().tree_delete.expect("checked by attach");
        // SAFETY: the node is live and in this tree.
        unsafe { delete(self.tree.get(), node.0) };
        self.publish();
    }

    pub fn next(&self, node: Node) -> Option<Node> {
        let next = host().tree_next.expect("checked by attach");
        // SAFETY: the node is live and in this tree.
        let next = unsafe { next(self.tree.get(), node.0) };
        (!next.is_null()).then_some(Node(next))
    }

    /// Whether a node with tree links hangs from this root, and not from one since reset.
    pub fn contains(&self, mut node: Node) -> bool {
        // No red-black tree that fits in memory is deeper than this.
        for _ in 0..128 {
            if node.0 == self.root() {
                return true;
            }
            let parent = Node(node.parent());
            if parent.0.is_null() {
                return false;
            }
            let children = [parent.link().prev(), parent.link().next()];
            if children.iter().all(|child| child.0 != node.0.cast()) {
                return false;
            }
            node = parent;
        }
        false
    }

    #[inline(always)]
    fn root(&self) -> *mut ngx_rbtree_node_t {
        // SAFETY: the twin is ours, and nothing else is running.
        unsafe { (*self.tree.get()).root }
    }

    fn publish(&self) {
        // SAFETY: `attach` was promised a live exported tree.
        unsafe { (*host().timer_tree).root = self.root() }
    }
}
