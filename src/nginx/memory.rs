//! Reading this process's memory at addresses that may be wrong.
//!
//! A worker that is looked at in the middle of a handler has structures that are half made or
//! long freed. So the kernel makes every copy, since it answers a bad address with an error.
//! `process_vm_readv` would do, but services' system call filters kill a process for it, and a
//! chroot has no `/proc/self/mem`. Sending the bytes through a socket works everywhere.

use std::cell::RefCell;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use rustc_hash::FxHashMap;

/// What is copied at once. No page is smaller, so a block is readable as a whole or not at all.
const BLOCK: usize = 4096;

/// No mapping lies above this, so adding a field's offset to a pointer cannot overflow.
const ADDRESS_SPACE: usize = 1 << 56;

/// A view of memory in which each block stays as it was when it was first read.
pub struct Memory {
    sender: UnixDatagram,
    receiver: UnixDatagram,
    blocks: RefCell<FxHashMap<usize, Option<Box<[u8; BLOCK]>>>>,
}

impl Memory {
    pub fn new() -> io::Result<Memory> {
        let (sender, receiver) = UnixDatagram::pair()?;
        Ok(Memory { sender, receiver, blocks: RefCell::default() })
    }

    pub fn array<const N: usize>(&self, address: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    pub fn bytes(&self, address: usize, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    pub fn byte(&self, address: usize) -> Option<u8> {
        self.array(address).map(u8::from_ne_bytes)
    }

    pub fn u16(&self, address: usize) -> Option<u16> {
        self.array(address).map(u16::from_ne_bytes)
    }

    pub fn u32(&self, address: usize) -> Option<u32> {
        self.array(address).map(u32::from_ne_bytes)
    }

    pub fn word(&self, address: usize) -> Option<usize> {
        self.array(address).map(usize::from_ne_bytes)
    }

    /// The word at `address`, unless it is null or cannot be an address.
    pub fn pointer(&self, address: usize) -> Option<usize> {
        self.word(address).filter(|&word| is_address(word))
    }

    /// Up to `limit` bytes of a C string.
    pub fn c_string(&self, address: usize, limit: usize) -> Option<Vec<u8>> {
        let bytes = (0..limit).map(|index| self.byte(address.checked_add(index)?));
        bytes.take_while(|&byte| byte != Some(0)).collect()
    }

    fn fill(&self, mut address: usize, mut rest: &mut [u8]) -> Option<()> {
        let mut blocks = self.blocks.borrow_mut();
        while !rest.is_empty() {
            let (start, skip) = (address - address % BLOCK, address % BLOCK);
            let block = blocks.entry(start).or_insert_with(|| self.copy(start)).as_ref()?;
            let (part, later) = rest.split_at_mut(rest.len().min(BLOCK - skip));
            part.copy_from_slice(&block[skip..skip + part.len()]);
            (address, rest) = (address + part.len(), later);
        }
        Some(())
    }

    /// Never inlined, so that valgrind can be told by name to allow it.
    #[inline(never)]
    fn copy(&self, start: usize) -> Option<Box<[u8; BLOCK]>> {
        let fd = self.sender.as_raw_fd();
        // SAFETY: `write` only reads, and fails with EFAULT where it cannot. libc's wrapper is
        // avoided because AddressSanitizer replaces it with one that checks the buffer.
        let sent =
            is_address(start) && unsafe { libc::syscall(libc::SYS_write, fd, start, BLOCK) } > 0;
        let mut block = sent.then(|| Box::new([0; BLOCK]))?;
        (self.receiver.recv(&mut *block).ok()? == BLOCK).then_some(block)
    }
}

/// Whether a word could point at anything.
pub fn is_address(word: usize) -> bool {
    (BLOCK..ADDRESS_SPACE).contains(&word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_across_blocks() {
        let data: Vec<u8> = (0..3 * BLOCK).map(|index| (index % 251) as u8).collect();
        let copy = Memory::new().unwrap().bytes(data.as_ptr().expose_provenance(), data.len());
        assert_eq!(copy, Some(data));
    }

    #[test]
    fn a_bad_address_gives_nothing() {
        let memory = Memory::new().unwrap();
        for address in [0, BLOCK, ADDRESS_SPACE - 4, usize::MAX - 3] {
            assert_eq!(memory.word(address), None);
            assert_eq!(memory.c_string(address, 10), None);
        }
    }
}
