//! A thread's registers, by their DWARF numbers, as far as they are known.

use crate::nginx::memory::Memory;
pub use machine::*;

#[derive(Clone)]
pub struct Registers {
    pub pc: usize,
    values: [Option<usize>; 32],
}

impl Registers {
    pub fn new(pc: usize, sp: usize) -> Registers {
        let mut registers = Registers { pc, values: [None; 32] };
        registers.set(SP, Some(sp));
        registers
    }

    /// Those that the kernel saved in a signal's `ucontext_t`.
    pub fn of_signal(memory: &Memory, context: usize) -> Option<Registers> {
        let saved = |index: usize| memory.word(context + SAVED_AT + index * size_of::<usize>());
        let values = std::array::from_fn(|number| saved(saved_index(number)?));
        Some(Registers { pc: saved(SAVED_PC)?, values })
    }

    pub fn get(&self, number: u16) -> Option<usize> {
        *self.values.get(usize::from(number))?
    }

    pub fn set(&mut self, number: u16, value: Option<usize>) {
        if let Some(register) = self.values.get_mut(usize::from(number)) {
            *register = value;
        }
    }

    pub fn sp(&self) -> usize {
        self.get(SP).unwrap_or(0)
    }
}

#[cfg(target_arch = "x86_64")]
mod machine {
    use libc::*;

    pub const SP: u16 = 7;
    pub const FRAME_POINTER: u16 = 6;
    pub const RETURN_ADDRESS: u16 = 16;
    /// Those that a call leaves unchanged.
    pub const PRESERVED: &[u16] = &[3, 6, 12, 13, 14, 15];
    /// Where LuaJIT's interpreter keeps its next instruction, and its frame: rdx, or rbp in a call.
    pub const LUA_PC: u16 = 3;
    pub const LUA_BASE: &[u16] = &[1, 6];

    pub(super) const SAVED_AT: usize = std::mem::offset_of!(ucontext_t, uc_mcontext.gregs);
    pub(super) const SAVED_PC: usize = REG_RIP as usize;

    pub(super) fn saved_index(number: usize) -> Option<usize> {
        let first = [REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP];
        first.into_iter().chain(REG_R8..=REG_R15).nth(number).map(|index| index as usize)
    }
}

#[cfg(target_arch = "aarch64")]
mod machine {
    pub const SP: u16 = 31;
    pub const FRAME_POINTER: u16 = 29;
    pub const RETURN_ADDRESS: u16 = 30;
    pub const PRESERVED: &[u16] = &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29];
    pub const LUA_PC: u16 = 21;
    pub const LUA_BASE: &[u16] = &[19];

    pub(super) const SAVED_AT: usize = std::mem::offset_of!(libc::ucontext_t, uc_mcontext.regs);
    pub(super) const SAVED_PC: usize = 32;

    pub(super) fn saved_index(number: usize) -> Option<usize> {
        Some(number)
    }
}

/// On any other processor no register is known, so a sample has only its call and its client.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod machine {
    pub const SP: u16 = u16::MAX;
    pub const FRAME_POINTER: u16 = u16::MAX;
    pub const RETURN_ADDRESS: u16 = u16::MAX;
    pub const PRESERVED: &[u16] = &[];
    pub const LUA_PC: u16 = u16::MAX;
    pub const LUA_BASE: &[u16] = &[];

    pub(super) const SAVED_AT: usize = 0;
    pub(super) const SAVED_PC: usize = 0;

    pub(super) fn saved_index(_: usize) -> Option<usize> {
        None
    }
}
