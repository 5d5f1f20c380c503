//! Recognising the call that a return address follows, on x86-64.

use crate::nginx::memory::Memory;

const CALL: &[u8] = &[0xe8];
const CALL_THROUGH_TABLE: &[u8] = &[0xff, 0x15];
const JUMP_THROUGH_TABLE: &[u8] = &[0xff, 0x25];
/// `endbr64` and `bnd`, which may come before that jump.
const STUB_PREFIXES: [&[u8]; 2] = [&[0xf3, 0x0f, 0x1e, 0xfa], &[0xf2]];

/// Each of those three ends with a distance from its own end.
const DISTANCE: usize = size_of::<i32>();

#[derive(Debug, PartialEq, Eq)]
pub enum Call {
    To(usize),
    /// Through a pointer that is no longer known.
    Indirect,
}

impl Call {
    /// The call that ends at `end`, if one does.
    pub fn before(memory: &Memory, end: usize) -> Option<Call> {
        if !cfg!(target_arch = "x86_64") {
            return None;
        }
        let skip = |at: usize, code: &[u8]| {
            (memory.bytes(at, code.len())? == code).then(|| at + code.len())
        };
        let operand =
            |at: usize| Some((at + DISTANCE).wrapping_add_signed(memory.u32(at)? as i32 as isize));
        let operand_of = |code: &[u8]| operand(skip(end - DISTANCE - code.len(), code)?);

        if let Some(target) = operand_of(CALL) {
            // A call into another object goes to a stub, which jumps on through a table.
            let jump =
                STUB_PREFIXES.iter().fold(target, |at, prefix| skip(at, prefix).unwrap_or(at));
            let beyond = skip(jump, JUMP_THROUGH_TABLE).and_then(|at| memory.word(operand(at)?));
            return Some(Call::To(beyond.unwrap_or(target)));
        }
        if let Some(entry) = operand_of(CALL_THROUGH_TABLE) {
            return memory.word(entry).map(Call::To);
        }
        let is_call =
            |len| matches!(memory.array(end - len), Some([0xff, mode]) if length(mode) == len);
        (2..=7).any(is_call).then_some(Call::Indirect)
    }
}

/// The length of an indirect call, from its second byte, which says where the pointer is.
fn length(mode: u8) -> usize {
    match mode {
        0x10..=0x13 | 0x16 | 0x17 | 0xd0..=0xd7 => 2,
        0x14 | 0x50..=0x53 | 0x55..=0x57 => 3,
        0x54 => 4,
        0x90..=0x93 | 0x95..=0x97 => 6,
        0x94 => 7,
        _ => 0,
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    /// What the end of `code` is taken for, with addresses counted from that end.
    fn call_of(code: &[u8], after: &[u8]) -> Option<Call> {
        let bytes = [&[0x90; 8], code, after, &[0x90; 32]].concat();
        let end = bytes.as_ptr().expose_provenance() + 8 + code.len();
        Call::before(&Memory::new().unwrap(), end).map(|call| match call {
            Call::To(target) if target >= end => Call::To(target - end),
            other => other,
        })
    }

    #[test]
    fn it_follows_calls_and_stubs() {
        let table = 0x1234_usize.to_ne_bytes();
        assert_eq!(call_of(&[0xe8, 9, 0, 0, 0], &[]), Some(Call::To(9)));
        assert_eq!(call_of(&[0xff, 0x15, 0, 0, 0, 0], &table), Some(Call::To(0x1234)));
        let stub = [STUB_PREFIXES[0], JUMP_THROUGH_TABLE, &[0; DISTANCE], &table].concat();
        assert_eq!(call_of(&[0xe8, 0, 0, 0, 0], &stub), Some(Call::To(0x1234)));
    }

    #[test]
    fn it_tells_an_indirect_call_from_a_jump() {
        assert_eq!(call_of(&[0xff, 0xd0], &[]), Some(Call::Indirect));
        assert_eq!(call_of(&[0xff, 0x53, 0x10], &[]), Some(Call::Indirect));
        assert_eq!(call_of(&[0xff, 0xe0], &[]), None);
    }
}
