
/*
 * For programs that host ngx-evcore: the layouts as this compiler sees them.
 * Modules do not need this file.
 */


#ifndef _NGX_EVCORE_HOST_H_INCLUDED_
#define _NGX_EVCORE_HOST_H_INCLUDED_


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>
#include <ngx_evcore.h>


#define NGX_EVCORE_MAX_FIELDS  128


typedef struct {
    ngx_evcore_host_t   host;
    ngx_evcore_field_t  fields[NGX_EVCORE_MAX_FIELDS];
} ngx_evcore_description_t;


static ngx_inline void
ngx_evcore_describe(ngx_evcore_description_t *d, const char *name,
    size_t offset, size_t size)
{
    ngx_evcore_field_t  *field;

    field = &d->fields[d->host.nfields++];

    field->name = name;
    field->offset = offset;
    field->size = size;
}


static ngx_inline size_t
ngx_evcore_first_bit(const void *value)
{
    size_t  n;

    for (n = 0; !(((const u_char *) value)[n / 8] >> n % 8 & 1); n++) {
        /* void */
    }

    return n;
}


#define ngx_evcore_type(type)                                                 \
    ngx_evcore_describe(d, #type, 0, 8 * sizeof(type))

#define ngx_evcore_field(type, field)                                         \
    ngx_evcore_describe(d, #type "." #field, 8 * offsetof(type, field),       \
                        8 * sizeof(((type *) 0)->field))

#define ngx_evcore_flag(type, flag)                                           \
    {                                                                         \
        type  value;                                                          \
                                                                              \
        ngx_memzero(&value, sizeof(type));                                    \
        value.flag = 1;                                                       \
        ngx_evcore_describe(d, #type "." #flag,                               \
                            ngx_evcore_first_bit(&value), 1);                 \
    }


/*
 * Fills in d->host for the timers alone, but for "log".  The program defines
 * ngx_current_msec and ngx_event_timer_rbtree, and links nginx's ngx_rbtree.c.
 */

static ngx_inline void
ngx_evcore_describe_host(ngx_evcore_description_t *d)
{
    ngx_memzero(d, sizeof(ngx_evcore_description_t));

    d->host.version = NGX_EVCORE_VERSION;
    d->host.fields = d->fields;
    d->host.current_msec = (const ngx_msec_t *) &ngx_current_msec;
    d->host.timer_tree = &ngx_event_timer_rbtree;
    d->host.tree_insert = ngx_rbtree_insert;
    d->host.tree_delete = ngx_rbtree_delete;
    d->host.tree_next = ngx_rbtree_next;
    d->host.tree_place = ngx_rbtree_insert_timer_value;

    ngx_evcore_type(ngx_queue_t);
    ngx_evcore_field(ngx_queue_t, prev);
    ngx_evcore_field(ngx_queue_t, next);

    ngx_evcore_type(ngx_rbtree_node_t);
    ngx_evcore_field(ngx_rbtree_node_t, key);
    ngx_evcore_field(ngx_rbtree_node_t, left);
    ngx_evcore_field(ngx_rbtree_node_t, right);
    ngx_evcore_field(ngx_rbtree_node_t, parent);
    ngx_evcore_field(ngx_rbtree_node_t, color);
    ngx_evcore_field(ngx_rbtree_node_t, data);

    ngx_evcore_type(ngx_rbtree_t);
    ngx_evcore_field(ngx_rbtree_t, root);
    ngx_evcore_field(ngx_rbtree_t, sentinel);
    ngx_evcore_field(ngx_rbtree_t, insert);

    ngx_evcore_type(ngx_event_t);
    ngx_evcore_field(ngx_event_t, data);
    ngx_evcore_field(ngx_event_t, available);
    ngx_evcore_field(ngx_event_t, handler);
    ngx_evcore_field(ngx_event_t, log);
    ngx_evcore_field(ngx_event_t, timer);
    ngx_evcore_field(ngx_event_t, queue);
    ngx_evcore_flag(ngx_event_t, write);
    ngx_evcore_flag(ngx_event_t, accept);
    ngx_evcore_flag(ngx_event_t, instance);
    ngx_evcore_flag(ngx_event_t, active);
    ngx_evcore_flag(ngx_event_t, ready);
    ngx_evcore_flag(ngx_event_t, complete);
    ngx_evcore_flag(ngx_event_t, timedout);
    ngx_evcore_flag(ngx_event_t, timer_set);
    ngx_evcore_flag(ngx_event_t, delayed);
    ngx_evcore_flag(ngx_event_t, pending_eof);
    ngx_evcore_flag(ngx_event_t, posted);
    ngx_evcore_flag(ngx_event_t, cancelable);

    ngx_evcore_type(ngx_connection_t);
    ngx_evcore_field(ngx_connection_t, read);
    ngx_evcore_field(ngx_connection_t, write);
    ngx_evcore_field(ngx_connection_t, fd);
    ngx_evcore_field(ngx_connection_t, listening);
    ngx_evcore_field(ngx_connection_t, pool);
    ngx_evcore_field(ngx_connection_t, sent);
    ngx_evcore_field(ngx_connection_t, queue);
    ngx_evcore_field(ngx_connection_t, number);
    ngx_evcore_field(ngx_connection_t, requests);
    ngx_evcore_flag(ngx_connection_t, idle);

    ngx_evcore_type(ngx_listening_t);
    ngx_evcore_field(ngx_listening_t, fd);
    ngx_evcore_field(ngx_listening_t, addr_text);
    ngx_evcore_field(ngx_listening_t, type);
    ngx_evcore_field(ngx_listening_t, backlog);
    ngx_evcore_field(ngx_listening_t, connection);
    ngx_evcore_field(ngx_listening_t, worker);
    ngx_evcore_flag(ngx_listening_t, reuseport);

    ngx_evcore_type(ngx_cycle_t);
    ngx_evcore_field(ngx_cycle_t, log);
    ngx_evcore_field(ngx_cycle_t, free_connections);
    ngx_evcore_field(ngx_cycle_t, free_connection_n);
    ngx_evcore_field(ngx_cycle_t, reusable_connections_n);
    ngx_evcore_field(ngx_cycle_t, listening);
    ngx_evcore_field(ngx_cycle_t, connection_n);
    ngx_evcore_field(ngx_cycle_t, connections);
    ngx_evcore_field(ngx_cycle_t, read_events);
    ngx_evcore_field(ngx_cycle_t, write_events);

    ngx_evcore_type(ngx_log_t);
    ngx_evcore_field(ngx_log_t, log_level);
    ngx_evcore_field(ngx_log_t, file);
    ngx_evcore_field(ngx_log_t, connection);
    ngx_evcore_field(ngx_log_t, writer);
    ngx_evcore_field(ngx_log_t, next);

    ngx_evcore_type(ngx_open_file_t);
    ngx_evcore_field(ngx_open_file_t, fd);
    ngx_evcore_field(ngx_open_file_t, name);

    ngx_evcore_type(ngx_pool_data_t);
    ngx_evcore_field(ngx_pool_data_t, end);
    ngx_evcore_field(ngx_pool_data_t, next);

    ngx_evcore_type(ngx_pool_large_t);
    ngx_evcore_field(ngx_pool_large_t, next);
    ngx_evcore_field(ngx_pool_large_t, alloc);

    ngx_evcore_type(ngx_pool_t);
    ngx_evcore_field(ngx_pool_t, d);
    ngx_evcore_field(ngx_pool_t, large);

#if (NGX_DEBUG)
    ngx_evcore_describe(d, "NGX_DEBUG", 0, 1);
#else
    ngx_evcore_describe(d, "NGX_DEBUG", 0, 0);
#endif

#if (NGX_THREADS)
    ngx_evcore_describe(d, "NGX_THREADS", 0, 1);
#else
    ngx_evcore_describe(d, "NGX_THREADS", 0, 0);
#endif
}


#endif /* _NGX_EVCORE_HOST_H_INCLUDED_ */
