//! The Lua files and lines that the worker is at, read from LuaJIT's own structures.
//!
//! A hook would be the official way, but a compiled loop runs no hooks, a blocked call runs none
//! until it returns, and setting one displaces the user's. The layouts here are those of LuaJIT
//! 2.1 with 64-bit references, which is every 64-bit build's default. Each object is checked for
//! its type and each instruction for lying in its function, so any other layout gives no lines.

use super::registers::{LUA_BASE, LUA_PC, Registers};
use crate::nginx::memory::{Memory, is_address};
use crate::nginx::text::Text;

const MOST_LINES: usize = 4;
const NAME_LIMIT: usize = 70;

/// The size of a pointer and of a slot of Lua's stack, and that of an instruction.
const SLOT: usize = 8;
const INSTRUCTION: usize = 4;

/// Where every collected object has its type.
const TYPE: usize = 9;

/// `GCstr`
mod string {
    pub const TYPE: u8 = 4;
    pub const LEN: usize = 20;
    pub const TEXT: usize = 24;
}

/// `lua_State`, a coroutine.
mod state {
    pub const TYPE: u8 = 6;
    pub const GLOBAL: usize = 16;
    pub const BASE: usize = 32;
    pub const STACK_END: usize = 48;
    pub const STACK: usize = 56;
    pub const C_FRAME: usize = 80;
}

/// `GCproto`, a function's code.
mod proto {
    pub const TYPE: u8 = 7;
    pub const INSTRUCTIONS: usize = 12;
    pub const CHUNK_NAME: usize = 64;
    pub const FIRST_LINE: usize = 72;
    pub const LINES: usize = 76;
    pub const LINE_TABLE: usize = 80;
    pub const CODE: usize = 104;
}

/// `GCfunc`
mod function {
    pub const TYPE: u8 = 8;
    /// 0 for one that is written in Lua.
    pub const KIND: usize = 10;
    pub const CODE: usize = 32;
}

/// `GCtrace`, a compiled stretch of code.
mod trace {
    pub const TYPE: u8 = 9;
    pub const START_PROTO: usize = 64;
    pub const START_PC: usize = 72;
    pub const NUMBER: usize = 104;
}

/// `global_State`, and the compiler's state after it.
mod global {
    /// The number of the running trace, or below zero what else is going on.
    pub const VM_STATE: usize = 184;
    pub const INTERPRETING: i32 = -1;
    /// Later fields move between versions, and are searched for within these bounds.
    pub const RUNNING_STATE: std::ops::Range<usize> = 200..512;
    pub const TRACE_TABLE: std::ops::Range<usize> = 512..4096;
}

pub struct Coroutine<'a> {
    memory: &'a Memory,
    state: usize,
    /// Where the interpreter's C frame keeps the coroutine. The next instruction is kept beside it.
    slot: usize,
    c_frame: usize,
}

impl Coroutine<'_> {
    /// A running coroutine and the interpreter's frame on the C stack point at each other.
    pub fn running(memory: &Memory, sp: usize, loop_frame: usize) -> Option<Coroutine<'_>> {
        /// nginx enters Lua well within this depth.
        const DEEPEST: usize = 16 * 1024;
        const LARGEST_FRAME: usize = 256;
        const FLAGS: usize = 3;

        let first = sp.max(loop_frame.saturating_sub(DEEPEST)) / SLOT * SLOT;
        (first..loop_frame).step_by(SLOT).find_map(|slot| {
            let state = object(memory, memory.pointer(slot)?, state::TYPE)?;
            let c_frame = memory.word(state + state::C_FRAME)? & !FLAGS;
            (slot.checked_sub(c_frame)? < LARGEST_FRAME).then_some(Coroutine {
                memory,
                state,
                slot,
                c_frame,
            })
        })
    }

    /// Where the interpreter's frame has its return address. Compiled code runs in that frame.
    pub fn return_slot(&self) -> Option<usize> {
        const ON_X86_64: usize = 9 * SLOT;

        cfg!(target_arch = "x86_64").then_some(self.c_frame + ON_X86_64)
    }

    /// As `file:line`, the innermost first.
    pub fn lines(&self, registers: &Registers) -> Option<Vec<String>> {
        let global = self.memory.pointer(self.state + state::GLOBAL)?;
        let doing = self.memory.u32(global + global::VM_STATE)? as i32;
        let (line, base) = match usize::try_from(doing) {
            Ok(trace) => (Some(self.start_of_trace(global, trace)?), self.compiled_base(global)?),
            // The collector, when compiled code calls it. Nothing says which code that was.
            Err(_) if self.compiled_base(global).is_some() => return None,
            Err(_) => self.interpreted(registers, doing == global::INTERPRETING)?,
        };
        Some(line.into_iter().chain(self.callers(base)).take(MOST_LINES).collect())
    }

    /// The interpreter's frame, and its line unless it is in a C function. The interpreter keeps
    /// its place in registers, and stores it only before it calls out.
    fn interpreted(
        &self,
        registers: &Registers,
        in_registers: bool,
    ) -> Option<(Option<String>, usize)> {
        let saved_pc =
            if cfg!(target_arch = "x86_64") { self.slot + SLOT } else { self.slot - SLOT };
        let live =
            LUA_BASE.iter().filter(|_| in_registers).filter_map(|&number| registers.get(number));
        live.chain(self.memory.word(self.state + state::BASE)).find_map(|base| {
            if self.memory.byte(self.function_at(base)? + function::KIND)? != 0 {
                return Some((None, base));
            }
            let mut places =
                [registers.get(LUA_PC), self.memory.word(saved_pc)].into_iter().flatten();
            places.find_map(|next| self.line_before(base, next)).map(|line| (Some(line), base))
        })
    }

    /// The frame of the compiled code that is running. It is kept after the running coroutine.
    fn compiled_base(&self, global: usize) -> Option<usize> {
        let mut fields = global::RUNNING_STATE.step_by(SLOT).map(|offset| global + offset);
        self.memory
            .pointer(fields.rfind(|&field| self.memory.word(field) == Some(self.state))? + SLOT)
    }

    /// Compiled code keeps no lines, so this is where the loop, or the branch in it, begins.
    fn start_of_trace(&self, global: usize, number: usize) -> Option<String> {
        let memory = self.memory;
        global::TRACE_TABLE.step_by(SLOT).find_map(|offset| {
            let entry = memory.pointer(global + offset)? + number * SLOT;
            let trace = object(memory, memory.pointer(entry)?, trace::TYPE)?;
            (usize::from(memory.u16(trace + trace::NUMBER)?) == number).then_some(())?;
            self.line(
                memory.pointer(trace + trace::START_PROTO)?,
                memory.word(trace + trace::START_PC)?,
            )
        })
    }

    /// The lines of the calls that led to the frame at `base`.
    fn callers(&self, base: usize) -> impl Iterator<Item = String> {
        const MOST_FRAMES: usize = 64;

        let frames = std::iter::successors(self.caller_of(base), |&(base, _)| self.caller_of(base));
        frames.take(MOST_FRAMES).filter_map(|(base, next)| self.line_before(base, next?))
    }

    /// The frame below, and its next instruction if Lua code made the call.
    fn caller_of(&self, base: usize) -> Option<(usize, Option<usize>)> {
        const KIND: usize = 7;
        const METAMETHOD: usize = 2;

        self.function_at(base)?;
        // The link is the caller's next instruction, or else a distance with a kind in its low bits.
        let link = self.memory.word(base - SLOT)?;
        let (distance, next) = if link % INSTRUCTION == 0 {
            let call = self.memory.u32(link.checked_sub(INSTRUCTION)?)?;
            let callee_slot = usize::from((call >> 8) as u8);
            ((callee_slot + 2) * SLOT, Some(link))
        } else {
            (link & !KIND, self.memory.word(base - 3 * SLOT).filter(|_| link & KIND == METAMETHOD))
        };
        Some((base.checked_sub(distance)?, next))
    }

    /// The function whose frame starts at `base`, if that is a frame of this coroutine.
    fn function_at(&self, base: usize) -> Option<usize> {
        /// A value has its type above these bits.
        const REFERENCE: usize = (1 << 47) - 1;

        let first = self.memory.pointer(self.state + state::STACK)? + 2 * SLOT;
        (first..self.memory.pointer(self.state + state::STACK_END)?)
            .contains(&base)
            .then_some(())?;
        object(self.memory, self.memory.word(base - 2 * SLOT)? & REFERENCE, function::TYPE)
    }

    /// The line of the instruction before `next`, if that is in the function at `base`.
    fn line_before(&self, base: usize, next: usize) -> Option<String> {
        let code = self.memory.pointer(self.function_at(base)? + function::CODE)?;
        self.line(code - proto::CODE, next.checked_sub(INSTRUCTION)?)
    }

    fn line(&self, proto: usize, instruction: usize) -> Option<String> {
        let memory = self.memory;
        let proto = object(memory, proto, proto::TYPE)?;
        let index = instruction.checked_sub(proto + proto::CODE)? / INSTRUCTION;
        (index < memory.u32(proto + proto::INSTRUCTIONS)? as usize).then_some(())?;

        // The table has an entry, as narrow as will do, for each instruction but the first.
        let table = memory.pointer(proto + proto::LINE_TABLE)?;
        let below_first = match (index.checked_sub(1), memory.u32(proto + proto::LINES)?) {
            (None, _) => 0,
            (Some(entry), ..0x100) => memory.byte(table + entry)?.into(),
            (Some(entry), ..0x10000) => memory.u16(table + 2 * entry)?.into(),
            (Some(entry), _) => memory.u32(table + 4 * entry)?,
        };
        let line = memory.u32(proto + proto::FIRST_LINE)?.checked_add(below_first)?;
        Some(format!("{}:{line}", self.chunk_name(proto)?))
    }

    /// A file's name starts with `@`, and a label with `=`. Anything else is the source itself.
    fn chunk_name(&self, proto: usize) -> Option<String> {
        let name =
            object(self.memory, self.memory.pointer(proto + proto::CHUNK_NAME)?, string::TYPE)?;
        if !matches!(self.memory.byte(name + string::TEXT)?, b'@' | b'=') {
            return Some("[string]".into());
        }
        // The end of a long path says the most.
        let len = (self.memory.u32(name + string::LEN)? as usize).checked_sub(1)?;
        let cut = len.saturating_sub(NAME_LIMIT);
        let text = self.memory.bytes(name + string::TEXT + 1 + cut, len - cut)?;
        Some(format!("{}{:.NAME_LIMIT$}", if cut > 0 { "..." } else { "" }, Text(&text)))
    }
}

/// `address`, if a collected object of that type is there.
fn object(memory: &Memory, address: usize, kind: u8) -> Option<usize> {
    (is_address(address) && address % SLOT == 0 && memory.byte(address + TYPE)? == kind)
        .then_some(address)
}
