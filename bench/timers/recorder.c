
/*
 * Writes to the file TRACE what a stock nginx does to its timers.  It is linked
 * with that nginx's own objects, and ld's --wrap brings their calls here.
 *
 * A re-arm that nginx's 300 ms rule skips makes no call, and is not seen.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>

#include "trace.h"


void __real_ngx_rbtree_insert(ngx_rbtree_t *tree, ngx_rbtree_node_t *node);
void __real_ngx_rbtree_delete(ngx_rbtree_t *tree, ngx_rbtree_node_t *node);


static void
record(ngx_rbtree_node_t *node, uint32_t delay)
{
    uintptr_t   ev, read, write;
    trace_op_t  op;

    static FILE        *file;
    static ngx_msec_t   last;

    if (file == NULL) {
        file = fopen(TRACE, "w");
        last = ngx_current_msec;
    }

    ev = (uintptr_t) ngx_rbtree_data(node, ngx_event_t, timer);
    read = (ev - (uintptr_t) ngx_cycle->read_events) / sizeof(ngx_event_t);
    write = (ev - (uintptr_t) ngx_cycle->write_events) / sizeof(ngx_event_t);

    op = (trace_op_t) { ngx_current_msec - last, TRACE_OTHER, ev % TRACE_OTHERS,
                        delay };

    if (read < ngx_cycle->connection_n) {
        op.kind = TRACE_READ;
        op.index = read;

    } else if (write < ngx_cycle->connection_n) {
        op.kind = TRACE_WRITE;
        op.index = write;
    }

    last = ngx_current_msec;

    if (file == NULL || fwrite(&op, sizeof(op), 1, file) != 1) {
        abort();
    }
}


void
__wrap_ngx_rbtree_insert(ngx_rbtree_t *tree, ngx_rbtree_node_t *node)
{
    if (tree == &ngx_event_timer_rbtree) {
        record(node, node->key - ngx_current_msec);
    }

    __real_ngx_rbtree_insert(tree, node);
}


void
__wrap_ngx_rbtree_delete(ngx_rbtree_t *tree, ngx_rbtree_node_t *node)
{
    /* a timer that is due is expiring, which a replayed store does by itself */

    if (tree == &ngx_event_timer_rbtree
        && (ngx_msec_int_t) (node->key - ngx_current_msec) > 0)
    {
        record(node, TRACE_CANCEL);
    }

    __real_ngx_rbtree_delete(tree, node);
}
