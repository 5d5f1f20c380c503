
/*
 * Preloaded into nginx, this makes it look like a fork with one more bit
 * before "cancelable".
 */


#include <ngx_config.h>
#include <ngx_core.h>


ngx_int_t
ngx_evcore_attach(const ngx_evcore_host_t *host)
{
    size_t       i;
    ngx_int_t  (*attach)(const ngx_evcore_host_t *host);

    for (i = 0; i < host->nfields; i++) {
        if (strcmp(host->fields[i].name, "ngx_event_t.cancelable") == 0) {
            ((ngx_evcore_field_t *) host->fields)[i].offset++;
        }
    }

    attach = dlsym(RTLD_NEXT, "ngx_evcore_attach");

    return attach(host);
}
