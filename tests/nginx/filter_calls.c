
/*
 * For LD_PRELOAD: answers the system calls in CALLS with ACTION, as systemd's
 * SystemCallFilter does.
 */


#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>


__attribute__((constructor)) static void
filter_calls(void)
{
    int     calls[] = { CALLS };
    size_t  i;

    for (i = 0; i < sizeof(calls) / sizeof(int); i++) {
        struct sock_filter  code[] = {
            BPF_STMT(BPF_LD|BPF_W|BPF_ABS, 0),
            BPF_JUMP(BPF_JMP|BPF_JEQ|BPF_K, calls[i], 0, 1),
            BPF_STMT(BPF_RET|BPF_K, ACTION),
            BPF_STMT(BPF_RET|BPF_K, SECCOMP_RET_ALLOW)
        };
        struct sock_fprog  program = { 4, code };

        if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0
            || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0)
        {
            abort();
        }
    }
}
