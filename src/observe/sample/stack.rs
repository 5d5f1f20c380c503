//! The worker's callers, from the unwinding tables that every object carries in memory.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, Encoding, EndianSlice, EvaluationResult,
    Expression, Location, NativeEndian, RegisterRule, UnwindContext, UnwindSection, Value,
};
use rustc_hash::FxHashMap;

use super::call::Call;
use super::registers::{FRAME_POINTER, PRESERVED, RETURN_ADDRESS, Registers, SP};
use crate::nginx::memory::{Memory, is_address};
use crate::nginx::objects::{Object, with_object};
use crate::nginx::symbols::exported_name;

const WORD: usize = size_of::<usize>();

/// The work allowed for one stack. PCRE 1 recurses for each repetition that it matches.
const MOST_STEPS: usize = 30_000;

/// How far above a frame that has no table its return address is looked for.
const LONGEST_SEARCH: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Frame {
    /// An address inside the instruction that a function is at.
    Code(usize),
    /// Frames may be missing here.
    Gap,
}

#[derive(Default)]
pub struct Stack {
    /// The innermost first, down to the handler. Direct recursion counts once.
    pub frames: Vec<Frame>,
    /// What those functions keep in registers across their calls, in the same order. Unlike the
    /// words on the stack, none of these is left over from a call that has returned.
    pub variables: Vec<usize>,
}

/// The stack from `registers` up to the frame that holds the address `loop_frame`. If Lua is
/// running, `lua_return` is where its interpreter's frame has its return address.
pub fn unwind(
    memory: &Memory,
    registers: &Registers,
    loop_frame: usize,
    lua_return: Option<usize>,
) -> Stack {
    let mut unwinder = Unwinder { memory, loop_frame, rules: FxHashMap::default(), steps: 0 };
    let mut stack = Stack::default();
    if let Err(stuck) = unwinder.follow(registers.clone(), &mut stack) {
        stack.frames.push(Frame::Gap);
        let rest = unwinder.search_above(&stuck, lua_return.unwrap_or(loop_frame));
        let rest = rest
            .or_else(|| unwinder.resume_at(lua_return.filter(|&slot| slot >= stuck.sp())?))
            .unwrap_or_default();
        stack.frames.extend(rest.frames);
        stack.variables.extend(rest.variables);
    }
    stack
}

struct Unwinder<'a> {
    memory: &'a Memory,
    loop_frame: usize,
    rules: FxHashMap<usize, Option<Rule>>,
    steps: usize,
}

impl Unwinder<'_> {
    /// Adds frames until it reaches the loop, or returns the one whose caller it cannot find.
    fn follow(&mut self, mut frame: Registers, stack: &mut Stack) -> Result<(), Box<Registers>> {
        loop {
            let caller = self.caller_of(&frame);
            if caller.as_ref().is_some_and(|caller| caller.sp() > self.loop_frame)
                && is_ours(frame.pc)
            {
                return Ok(());
            }
            if stack.frames.last() != Some(&Frame::Code(frame.pc)) {
                stack.frames.push(Frame::Code(frame.pc));
                stack.variables.extend(PRESERVED.iter().filter_map(|&number| frame.get(number)));
            }
            frame = caller.filter(|caller| caller.sp() <= self.loop_frame).ok_or(frame)?;
        }
    }

    fn caller_of(&mut self, frame: &Registers) -> Option<Registers> {
        self.steps += 1;
        let memory = (self.steps <= MOST_STEPS).then_some(self.memory)?;
        self.rule_at(frame.pc)?.apply(memory, frame).filter(|caller| caller.sp() >= frame.sp())
    }

    fn rule_at(&mut self, pc: usize) -> Option<&Rule> {
        self.rules
            .entry(pc)
            .or_insert_with(|| with_object(pc, |object| Rule::find(object, pc)))
            .as_ref()
    }

    /// Code that PCRE has compiled has no table, and the kernel does not tell a blocked thread's
    /// frame pointer. Then look up the stack for a return address. Old ones lie about there too,
    /// and may even lead to the loop, so believe only a call that is known to have led here.
    fn search_above(&mut self, stuck: &Registers, end: usize) -> Option<Stack> {
        let function = self.rule_at(stuck.pc).map(|rule| rule.function);
        let is_generated = with_object(stuck.pc, |_| Some(())).is_none();
        (stuck.sp()..end.min(stuck.sp().saturating_add(LONGEST_SEARCH))).step_by(WORD).find_map(
            |slot| {
                let address = self.memory.pointer(slot)?;
                self.rule_at(address - 1)?;
                match Call::before(self.memory, address)? {
                    Call::To(target) if Some(target) == function => self.resume_at(slot),
                    Call::Indirect if is_generated => self.resume_at(slot).filter(is_in_pcre),
                    _ => None,
                }
            },
        )
    }

    /// The callers from the return address in `slot` on, if they lead all the way to the loop.
    fn resume_at(&mut self, slot: usize) -> Option<Stack> {
        let pc = self.memory.pointer(slot)? - 1;
        // The callee began by pushing registers, with the frame pointer somewhere among them.
        (1..=PRESERVED.len()).find_map(|pushed| {
            let (mut frame, mut stack) = (Registers::new(pc, slot + WORD), Stack::default());
            frame.set(FRAME_POINTER, self.memory.word(slot - pushed * WORD));
            self.follow(frame, &mut stack).ok().map(|()| stack)
        })
    }
}

/// PCRE enters compiled code within this many calls of a function that it exports.
const PCRE_DEPTH: usize = 3;

fn is_in_pcre(stack: &Stack) -> bool {
    stack.frames.iter().take(PCRE_DEPTH).any(|&frame| {
        matches!(frame, Frame::Code(pc) if exported_name(pc).is_some_and(|name| name.starts_with("pcre")))
    })
}

/// Whether `pc` is in the same object as the event loop.
fn is_ours(pc: usize) -> bool {
    let bias = |address| with_object(address, |object| Some(object.bias));
    bias(pc) == bias(is_ours as *const () as usize)
}

/// How to get from the registers at one instruction to those of the function's caller.
struct Rule {
    function: usize,
    caller_sp: CallerSp,
    /// Registers, each with where it was saved relative to the caller's stack pointer.
    saved: Vec<(u16, i64)>,
}

enum CallerSp {
    Offset(u16, i64),
    /// Hand-written code that aligns its stack, as OpenSSL's does, gives a formula.
    Formula(Vec<u8>, Encoding),
}

impl Rule {
    fn find(object: &Object, pc: usize) -> Option<Rule> {
        let index_at = object.eh_frame_hdr()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index_at as u64);
        let index = EhFrameHdr::new(object.constant_bytes(index_at)?, NativeEndian);
        let index = index.parse(&bases, WORD as u8).ok()?;
        let tables_at = index.eh_frame_ptr().direct().ok()?;
        let bases = bases.set_eh_frame(tables_at);
        let mut tables = EhFrame::new(object.constant_bytes(tables_at as usize)?, NativeEndian);
        if cfg!(target_arch = "aarch64") {
            tables.set_vendor(gimli::Vendor::AArch64);
        }

        let entry = index
            .table()?
            .fde_for_address(&tables, &bases, pc as u64, EhFrame::cie_from_offset)
            .ok()?;
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&tables, &bases, &mut context, pc as u64).ok()?;
        let caller_sp = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                CallerSp::Offset(register.0, *offset)
            }
            CfaRule::Expression(formula) => {
                CallerSp::Formula(formula.get(&tables).ok()?.0.to_vec(), entry.cie().encoding())
            }
        };
        let saved = row.registers().filter_map(|(register, rule)| match rule {
            RegisterRule::Offset(offset) => Some((register.0, *offset)),
            _ => None,
        });
        Some(Rule { function: entry.initial_address() as usize, caller_sp, saved: saved.collect() })
    }

    fn apply(&self, memory: &Memory, frame: &Registers) -> Option<Registers> {
        /// arm64 may keep a signature in the bits of a return address above these.
        const ADDRESS_BITS: usize = (1 << 48) - 1;

        let sp = match &self.caller_sp {
            CallerSp::Offset(register, offset) => {
                frame.get(*register)?.wrapping_add_signed(*offset as isize)
            }
            CallerSp::Formula(formula, encoding) => evaluate(formula, *encoding, memory, frame)?,
        };
        let value = |number: u16| match self.saved.iter().find(|(saved, _)| *saved == number) {
            Some(&(_, offset)) => memory.word(sp.wrapping_add_signed(offset as isize)),
            None => frame.get(number),
        };
        // A return address is that of the next instruction, which may be another function's.
        let pc = (value(RETURN_ADDRESS)? & ADDRESS_BITS).checked_sub(1)?;
        let mut caller = Registers::new(pc, sp);
        PRESERVED.iter().for_each(|&number| caller.set(number, value(number)));
        is_address(caller.get(SP)?).then_some(caller)
    }
}

fn evaluate(
    formula: &[u8],
    encoding: Encoding,
    memory: &Memory,
    frame: &Registers,
) -> Option<usize> {
    const MOST_OPERATIONS: u32 = 100;

    let mut evaluation = Expression(EndianSlice::new(formula, NativeEndian)).evaluation(encoding);
    evaluation.set_max_iterations(MOST_OPERATIONS);
    let value = |word: usize| Value::Generic(word as u64);
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(value(frame.get(register.0)?))
            }
            EvaluationResult::RequiresMemory { address, .. } => {
                evaluation.resume_with_memory(value(memory.word(address as usize)?))
            }
            EvaluationResult::Complete => match evaluation.as_result().first()?.location {
                Location::Address { address } => return Some(address as usize),
                _ => return None,
            },
            _ => return None,
        };
    }
}
