//! The system call in which the worker is blocked. The kernel tells it without disturbing the call.

use std::{fs, io};

use syscalls::Sysno;

use super::registers::Registers;
use crate::nginx::memory::Memory;
use crate::nginx::text::Text;

/// The most of a file's name that is shown.
const NAME_LIMIT: usize = 160;

/// Calls whose first argument is a descriptor.
const ON_DESCRIPTOR: &str = "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 \
    close fstat fsync fdatasync ftruncate fallocate flock fcntl ioctl getdents64 connect accept \
    accept4 recvfrom recvmsg sendto sendmsg splice copy_file_range readahead fadvise64";
/// Calls whose first argument is a path, and those whose second is.
const ON_PATH: &str =
    "open creat stat lstat statfs access readlink unlink rename mkdir rmdir chmod";
const ON_PATH_AT: &str = "openat openat2 newfstatat fstatat statx faccessat faccessat2 readlinkat \
    unlinkat renameat renameat2 mkdirat fchmodat utimensat";

pub struct Blocked {
    /// With its arguments. `None` outside any call, as in a page fault.
    call: Option<(usize, Vec<usize>)>,
    sp: usize,
    pc: usize,
}

impl Blocked {
    /// `None` if the worker is running, or ready to. `/proc/self` is the process's first thread.
    pub fn now() -> io::Result<Option<Blocked>> {
        fs::read_to_string("/proc/self/syscall").map(|line| Blocked::parse(&line))
    }

    fn parse(line: &str) -> Option<Blocked> {
        let mut words = line.split_whitespace();
        let number = words.next()?.parse().ok();
        let hex = |word: &str| usize::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let mut values: Vec<usize> = words.map(hex).collect::<Option<_>>()?;
        let (pc, sp) = (values.pop()?, values.pop()?);
        Some(Blocked { call: number.map(|number| (number, values)), sp, pc })
    }

    /// Whether both are at one place in the code, as in a loop of reads.
    pub fn is_like(&self, other: &Blocked) -> bool {
        (self.sp, self.pc) == (other.sp, other.pc)
    }

    pub fn registers(&self) -> Registers {
        Registers::new(self.pc, self.sp)
    }

    /// As in `write("/var/log/nginx/access.log")`.
    pub fn describe(&self, memory: &Memory) -> String {
        let Some((number, arguments)) = &self.call else { return "a page fault".into() };
        let Some(name) = Sysno::new(*number).map(|call| call.name()) else {
            return format!("system call {number}");
        };
        let path = |index: usize| memory.c_string(*arguments.get(index)?, NAME_LIMIT + 1);
        let descriptor = |index: usize| {
            let link = fs::read_link(format!("/proc/self/fd/{}", *arguments.get(index)? as i32));
            Some(link.ok()?.into_os_string().into_encoded_bytes())
        };
        let is_among = |names: &str| names.split(' ').any(|listed| listed == name);
        let file = match name {
            "sendfile" => descriptor(1),
            _ if is_among(ON_DESCRIPTOR) => descriptor(0),
            _ if is_among(ON_PATH) => path(0),
            _ if is_among(ON_PATH_AT) => path(1),
            _ => None,
        };
        match file {
            Some(file) => format!("{name}(\"{:.NAME_LIMIT$}\")", Text(&file)),
            None => format!("{name}()"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_the_kernels_three_forms() {
        assert!(Blocked::parse("running\n").is_none());
        let fault = Blocked::parse("-1 0x10 0x20\n").unwrap();
        assert_eq!((fault.call, fault.sp, fault.pc), (None, 0x10, 0x20));
        let call = Blocked::parse("1 0x3 0x4 0x5 0x0 0x0 0xa 0x10 0x20\n").unwrap();
        assert_eq!((call.call, call.sp, call.pc), (Some((1, vec![3, 4, 5, 0, 0, 10])), 0x10, 0x20));
    }
}
