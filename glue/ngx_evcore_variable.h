
/*
 * The value of $evcore_loop_lag, for the http and stream modules.
 */


#ifndef _NGX_EVCORE_VARIABLE_H_INCLUDED_
#define _NGX_EVCORE_VARIABLE_H_INCLUDED_


#include "ngx_evcore_glue.h"


static ngx_str_t  ngx_evcore_loop_lag_name = ngx_string("evcore_loop_lag");


static ngx_inline ngx_int_t
ngx_evcore_loop_lag_value(ngx_pool_t *pool, ngx_variable_value_t *v,
    ngx_msec_t ms)
{
    u_char  *p;

    p = ngx_pnalloc(pool, NGX_TIME_T_LEN + 4);
    if (p == NULL) {
        return NGX_ERROR;
    }

    v->len = ngx_sprintf(p, "%T.%03M", (time_t) ms / 1000, ms % 1000) - p;
    v->valid = 1;
    v->no_cacheable = 1;
    v->not_found = 0;
    v->data = p;

    return NGX_OK;
}


#endif /* _NGX_EVCORE_VARIABLE_H_INCLUDED_ */
