
/*
 * One operation on a timer, as recorder.c writes it and the driver replays it.
 */


#define TRACE_CANCEL  UINT32_MAX

/* events outside connections are told apart by their addresses, modulo this */
#define TRACE_OTHERS  65521


typedef enum {
    TRACE_READ = 0,
    TRACE_WRITE,
    TRACE_OTHER
} trace_kind_e;


typedef struct {
    uint32_t  elapsed;    /* milliseconds since the operation before */
    uint32_t  kind;
    uint32_t  index;      /* among the events of its kind */
    uint32_t  delay;      /* or TRACE_CANCEL */
} trace_op_t;
