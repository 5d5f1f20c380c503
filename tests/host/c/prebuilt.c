
/*
 * A module built against stock headers: nginx's inlines, with a cancel
 * routed as the patch routes it.
 */


#define ngx_rbtree_delete  routed_delete

#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>
#include <ngx_evcore.h>


void
routed_delete(ngx_rbtree_t *tree, ngx_rbtree_node_t *node)
{
    ngx_evcore_delete_timer(node);
}


void
prebuilt_add_timer(ngx_event_t *ev, ngx_msec_t timer)
{
    ngx_add_timer(ev, timer);
}


void
prebuilt_del_timer(ngx_event_t *ev)
{
    ngx_del_timer(ev);
}
