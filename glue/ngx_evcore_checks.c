
/*
 * Refuses a binary that the dynamic module cannot serve.
 *
 * nginx compares only a module's version and a few options with its own, and
 * forks and distributions add fields without changing either.  So the
 * binary's functions are run on objects that are laid out by our headers, to
 * see whether they read and write the same places.
 */


#include "ngx_evcore_glue.h"


#if !(NGX_EVCORE)

/* in words: several times what any fork's event or connection takes */
#define NGX_EVCORE_ROOM   128

/* enough for a real tree to rotate */
#define NGX_EVCORE_NODES  8

/* the padding at the end of a node, where the store keeps a note */
#define NGX_EVCORE_NOTE   (offsetof(ngx_rbtree_node_t, data) + 1)


typedef union {
    ngx_event_t         event;
    ngx_connection_t    connection;
    void               *words[NGX_EVCORE_ROOM];
} ngx_evcore_room_t;


typedef struct {
    ngx_evcore_room_t   spare;
    ngx_evcore_room_t   connection;
    ngx_evcore_room_t   read;
    ngx_evcore_room_t   write;
    ngx_log_t           silent;
} ngx_evcore_sample_t;


static void *ngx_evcore_guard_create_conf(ngx_cycle_t *cycle);
static char *ngx_evcore_check_fork(void);
static char *ngx_evcore_check_layouts(ngx_cycle_t *cycle);
static char *ngx_evcore_check_sizes(ngx_cycle_t *current,
    ngx_evcore_sample_t *s);
static char *ngx_evcore_check_event(ngx_cycle_t *current, ngx_event_t *ev);
static char *ngx_evcore_check_connection(ngx_cycle_t *current,
    ngx_connection_t *c);
static size_t ngx_evcore_written_size(ngx_evcore_room_t *room, void *filler);
static void ngx_evcore_count_call(ngx_event_t *ev);
static char *ngx_evcore_check_rbtree(void);
static void ngx_evcore_link_below_head(ngx_rbtree_node_t *root,
    ngx_rbtree_node_t *node, ngx_rbtree_node_t *sentinel);
static ngx_uint_t ngx_evcore_is_list(ngx_rbtree_t *tree, ngx_uint_t length);


/*
 * A binary with the library has modules of the same names as ours, for which
 * nginx would say only "already loaded".  This one comes before them.
 */

static ngx_core_module_t  ngx_evcore_guard_module_ctx = {
    ngx_string("evcore_guard"),
    ngx_evcore_guard_create_conf,
    NULL
};


ngx_module_t  ngx_evcore_guard_module = {
    NGX_MODULE_V1,
    &ngx_evcore_guard_module_ctx,          /* module context */
    NULL,                                  /* module directives */
    NGX_CORE_MODULE,                       /* module type */
    NULL,                                  /* init master */
    NULL,                                  /* init module */
    NULL,                                  /* init process */
    NULL,                                  /* init thread */
    NULL,                                  /* exit thread */
    NULL,                                  /* exit process */
    NULL,                                  /* exit master */
    NGX_MODULE_V1_PADDING
};


static void *
ngx_evcore_guard_create_conf(ngx_cycle_t *cycle)
{
    ngx_uint_t  i;

    for (i = 0; cycle->modules[i]; i++) {
        if (ngx_strcmp(cycle->modules[i]->name, "ngx_evcore_module") == 0) {
            ngx_log_error(NGX_LOG_EMERG, cycle->log, 0,
                          "evcore: this nginx already has ngx-evcore built "
                          "in; remove the \"load_module\" line for it");
            return NULL;
        }
    }

    return cycle;
}


ngx_int_t
ngx_evcore_check_binary(ngx_cycle_t *cycle)
{
    char  *reason;

    reason = ngx_evcore_check_fork();

    if (reason == NULL) {
        reason = ngx_evcore_check_rbtree();

        if (reason) {
            ngx_log_error(NGX_LOG_EMERG, cycle->log, 0,
                          "evcore: the module cannot work with this nginx's "
                          "rbtree: %s", reason);
            return NGX_ERROR;
        }

        reason = ngx_evcore_check_layouts(cycle);
    }

    if (reason) {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, 0,
                      "evcore: the module was built for another nginx: %s; "
                      "build it from the source of this one", reason);
        return NGX_ERROR;
    }

    return NGX_OK;
}


/* OpenResty's loop has one more queue, which the module must know about */

static char *
ngx_evcore_check_fork(void)
{
    void  *queue;

    queue = dlsym(RTLD_DEFAULT, "ngx_posted_delayed_events");

#ifdef HAVE_POSTED_DELAYED_EVENTS_PATCH
    return queue ? NULL : "it is for OpenResty, and this is not OpenResty";
#else
    return queue ? "this is OpenResty, and it is not for OpenResty" : NULL;
#endif
}


/*
 * The functions under test work on the current cycle and the timer tree,
 * which are in use with "master_process off", so both are put back.
 * Each step relies only on what the steps before it have shown.
 */

static char *
ngx_evcore_check_layouts(ngx_cycle_t *cycle)
{
    char                 *reason;
    ngx_cycle_t          *current, saved_cycle;
    ngx_rbtree_t          saved_timers;
    ngx_evcore_sample_t   s;

    current = (ngx_cycle_t *) ngx_cycle;

    if (cycle->old_cycle != current) {
        return "ngx_cycle_t differs";
    }

    saved_cycle = *current;
    saved_timers = ngx_event_timer_rbtree;

    reason = ngx_evcore_check_sizes(current, &s);

    if (reason == NULL) {
        reason = ngx_evcore_check_event(current, &s.read.event);
    }

    if (reason == NULL) {
        reason = ngx_evcore_check_connection(current, &s.connection.connection);
    }

    *current = saved_cycle;
    ngx_event_timer_rbtree = saved_timers;

    return reason;
}


/*
 * ngx_get_connection() zeroes a connection and its events, which shows their
 * sizes.  They are filled with a pointer that the binary can safely follow.
 */

static char *
ngx_evcore_check_sizes(ngx_cycle_t *current, ngx_evcore_sample_t *s)
{
    ngx_uint_t         i, instance;
    ngx_event_t       *rev, *wev;
    ngx_connection_t  *c;

    ngx_memzero(s, sizeof(ngx_evcore_sample_t));

    for (i = 0; i < NGX_EVCORE_ROOM; i++) {
        s->connection.words[i] = &s->spare;
        s->read.words[i] = &s->spare;
        s->write.words[i] = &s->spare;
    }

    c = &s->connection.connection;
    rev = &s->read.event;
    wev = &s->write.event;

    c->read = rev;
    c->write = wev;
    instance = rev->instance;

    current->files = NULL;
    current->free_connections = c;
    current->reusable_connections_n = 0;
    ngx_queue_init(&current->reusable_connections_queue);

    /* no descriptor has this number */

    if (ngx_get_connection(NGX_MAX_INT32_VALUE, &s->silent) != c
        || c->fd != NGX_MAX_INT32_VALUE
        || c->log != &s->silent
        || ngx_evcore_written_size(&s->connection, &s->spare)
           != sizeof(ngx_connection_t))
    {
        return "ngx_connection_t has other fields";
    }

    if (rev->data != c
        || rev->index != NGX_INVALID_INDEX
        || ngx_evcore_written_size(&s->read, &s->spare) != sizeof(ngx_event_t))
    {
        return "ngx_event_t has other fields";
    }

    if (!wev->write || rev->instance == instance) {
        return "ngx_event_t has its \"write\" or \"instance\" flag elsewhere";
    }

    /* from here on, a misplaced read finds zeroes */

    ngx_memzero(c + 1, sizeof(ngx_evcore_room_t) - sizeof(ngx_connection_t));
    ngx_memzero(rev + 1, sizeof(ngx_evcore_room_t) - sizeof(ngx_event_t));

    rev->log = &s->silent;
    rev->handler = ngx_evcore_count_call;

    return NULL;
}


/* the flags that are not tried lie between ones that are */

static char *
ngx_evcore_check_event(ngx_cycle_t *current, ngx_event_t *ev)
{
    ngx_queue_t        posted;
    ngx_rbtree_node_t  sentinel;

    ngx_rbtree_init(&ngx_event_timer_rbtree, &sentinel,
                    ngx_rbtree_insert_timer_value);

    ev->timer.key = ngx_current_msec;
    ngx_rbtree_insert(&ngx_event_timer_rbtree, &ev->timer);

    ev->cancelable = 1;

    if (ngx_event_no_timers_left() != NGX_OK) {
        return "ngx_event_t has its \"cancelable\" flag elsewhere";
    }

    ev->timer_set = 1;
    ngx_event_expire_timers();

    if (ev->available != 1 || ev->timer_set || !ev->timedout) {
        return "ngx_event_t has its timer's flags elsewhere";
    }

    ngx_queue_init(&posted);
    ngx_post_event(ev, &posted);
    ngx_event_process_posted(current, &posted);

    if (ev->available != 2 || ev->posted) {
        return "ngx_event_t has its \"posted\" flag elsewhere";
    }

    return NULL;
}


static char *
ngx_evcore_check_connection(ngx_cycle_t *current, ngx_connection_t *c)
{
    ngx_uint_t  reusable;

    ngx_reusable_connection(c, 1);
    reusable = c->reusable && c->queue.next != NULL;
    ngx_reusable_connection(c, 0);

    if (!reusable) {
        return "ngx_connection_t has its \"reusable\" flag elsewhere";
    }

    current->connections = c;
    current->connection_n = 1;

    c->idle = 1;
    ngx_close_idle_connections(current);

    if (!c->close) {
        return "ngx_connection_t has its \"idle\" flag elsewhere";
    }

    /* if this one is missed, close() is called, and fails */

    c->shared = 1;

    ngx_set_errno(0);
    ngx_close_connection(c);

    if (ngx_errno) {
        return "ngx_connection_t has its \"shared\" flag elsewhere";
    }

    return NULL;
}


static size_t
ngx_evcore_written_size(ngx_evcore_room_t *room, void *filler)
{
    ngx_uint_t  n;

    for (n = NGX_EVCORE_ROOM; n && room->words[n - 1] == filler; n--) {
        /* void */
    }

    return n * sizeof(void *);
}


static void
ngx_evcore_count_call(ngx_event_t *ev)
{
    ev->available++;
}


/*
 * The store keeps timers in lists that look like a tree to nginx: red nodes
 * under a black head, linked by "parent" and "right".  Inserting must leave
 * the place to the tree's "insert", and deleting must be a plain unlink.
 */

static char *
ngx_evcore_check_rbtree(void)
{
    ngx_uint_t         i;
    ngx_rbtree_t       tree;
    ngx_rbtree_node_t  sentinel, root, head, noted, nodes[NGX_EVCORE_NODES];

    ngx_memset(&noted, 0xa5, sizeof(ngx_rbtree_node_t));
    ngx_memset(nodes, 0xa5, sizeof(nodes));

    ngx_memzero(&sentinel, sizeof(ngx_rbtree_node_t));
    ngx_rbtree_init(&tree, &sentinel, ngx_evcore_link_below_head);

    ngx_memzero(&root, sizeof(ngx_rbtree_node_t));
    ngx_rbtree_insert(&tree, &root);

    head = root;
    head.parent = &head;
    head.right = &head;

    /* nginx never follows the root's parent, so the head is kept there */

    root.parent = &head;

    for (i = 0; i < NGX_EVCORE_NODES; i++) {
        ngx_rbtree_insert(&tree, &nodes[i]);

        if (tree.root != &root || !ngx_evcore_is_list(&tree, i + 1)) {
            return "ngx_rbtree_insert() does not leave a node where it is put";
        }
    }

    /* in steps of 3, which takes nodes from both ends and from the middle */

    for (i = 0; i < NGX_EVCORE_NODES; i++) {
        ngx_rbtree_delete(&tree, &nodes[i * 3 % NGX_EVCORE_NODES]);

        if (tree.root != &root
            || !ngx_evcore_is_list(&tree, NGX_EVCORE_NODES - 1 - i))
        {
            return "ngx_rbtree_delete() does more than unlink a red node";
        }
    }

    ngx_rbtree_init(&tree, &sentinel, ngx_rbtree_insert_timer_value);

    for (i = 0; i < NGX_EVCORE_NODES; i++) {
        nodes[i].key = i;
        ngx_rbtree_insert(&tree, &nodes[i]);
    }

    for (i = 0; i < NGX_EVCORE_NODES; i++) {
        ngx_rbtree_delete(&tree, &nodes[i]);

        if (ngx_memcmp((u_char *) &nodes[i] + NGX_EVCORE_NOTE,
                       (u_char *) &noted + NGX_EVCORE_NOTE,
                       sizeof(ngx_rbtree_node_t) - NGX_EVCORE_NOTE)
            != 0)
        {
            return "it writes to the padding of ngx_rbtree_node_t";
        }
    }

    return NULL;
}


static void
ngx_evcore_link_below_head(ngx_rbtree_node_t *root, ngx_rbtree_node_t *node,
    ngx_rbtree_node_t *sentinel)
{
    ngx_rbtree_node_t  *head;

    head = root->parent;

    node->left = sentinel;
    node->parent = head;
    node->right = head->right;
    ngx_rbt_red(node);

    head->right->parent = node;
    head->right = node;
}


static ngx_uint_t
ngx_evcore_is_list(ngx_rbtree_t *tree, ngx_uint_t length)
{
    ngx_rbtree_node_t  *head, *node;

    head = tree->root->parent;

    if (head == NULL || ngx_rbt_is_red(head)) {
        return 0;
    }

    for (node = head; /* void */ ; node = node->right, length--) {

        if (node->left != tree->sentinel
            || node->right == NULL
            || node->right->parent != node
            || (node != head && ngx_rbt_is_black(node)))
        {
            return 0;
        }

        if (length == 0) {
            return node->right == head;
        }
    }
}

#endif
