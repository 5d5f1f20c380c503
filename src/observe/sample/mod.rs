//! Finding out, from another thread, what the worker is doing at this moment.
//!
//! The worker must keep still while it is read. If it is blocked, it does, and the kernel says in
//! which call and with which stack pointer ([`syscall`]). If it is running, [`hold`] stops it for
//! a moment. From its registers [`stack`] finds the callers, [`lua`] the Lua lines, and
//! [`Client`] the request. All of them read through [`Memory`], so a wrong guess gives nothing
//! and cannot fault. None of the worker's code is called, and none of its data is written.

mod call;
mod hold;
mod lua;
mod registers;
mod stack;
mod syscall;

use std::io;
use std::time::Duration;

use crate::nginx::client::Client;
use crate::nginx::memory::Memory;
pub use hold::Holder;
use lua::Coroutine;
use registers::Registers;
pub use stack::Frame;
use syscall::Blocked;

/// The handler that is running.
#[derive(Clone, Copy)]
pub struct Subject {
    pub event: usize,
    /// An address in the stack frame from which the loop called it.
    pub loop_frame: usize,
}

#[derive(Clone)]
pub struct Sample {
    /// Computing, or blocked in a certain call. `None` where the kernel does not say.
    pub doing: Option<String>,
    /// The innermost first, in both.
    pub stack: Vec<Frame>,
    pub lua: Vec<String>,
    pub client: Option<Client>,
}

impl Sample {
    /// Asks for the `subject` once the worker keeps still. `None` if there is none, or the worker
    /// moved on, or it did not get to run within `patience`.
    pub fn take(
        subject: impl FnOnce() -> Option<Subject>,
        holder: Option<&Holder>,
        patience: Duration,
    ) -> Option<Sample> {
        let memory = Memory::new().ok()?;
        let blocked = Blocked::now();
        if let Ok(Some(call)) = &blocked {
            let subject = subject()?;
            let doing = Some(format!("blocked in {}", call.describe(&memory)));
            let sample = Sample { doing, ..Sample::read(&memory, subject, &call.registers()) };
            return Blocked::now().ok()?.filter(|later| later.is_like(call)).map(|_| sample);
        }
        holder?.hold(patience, |context| {
            let sample =
                Sample::read(&memory, subject()?, &Registers::of_signal(&memory, context)?);
            Some(Sample { doing: blocked.is_ok().then(|| "computing".into()), ..sample })
        })
    }

    fn read(memory: &Memory, subject: Subject, registers: &Registers) -> Sample {
        let lua = Coroutine::running(memory, registers.sp(), subject.loop_frame);
        let lua_return = lua.as_ref().and_then(Coroutine::return_slot);
        let stack = stack::unwind(memory, registers, subject.loop_frame, lua_return);
        Sample {
            doing: None,
            lua: lua.and_then(|lua| lua.lines(registers)).unwrap_or_default(),
            client: Client::find(memory, subject.event, &stack.variables),
            stack: stack.frames,
        }
    }

    /// The one that is most like the others. A handler may do several things, and this is from
    /// the one that it spent longest on.
    pub fn typical<'a>(samples: impl Iterator<Item = &'a Sample> + Clone) -> Option<&'a Sample> {
        samples.clone().max_by_key(|sample| {
            let count = |agrees: fn(&Sample, &Sample) -> bool| {
                samples.clone().filter(|other| agrees(sample, other)).count()
            };
            (
                count(|a, b| a.doing == b.doing && a.client == b.client),
                count(|a, b| !a.lua.is_empty() && a.lua == b.lua),
                samples.clone().map(|other| sample.callers_shared_with(other)).sum::<usize>(),
            )
        })
    }

    fn callers_shared_with(&self, other: &Sample) -> usize {
        self.stack.iter().rev().zip(other.stack.iter().rev()).take_while(|(a, b)| a == b).count()
    }
}

/// The client alone, for a worker that can be neither held nor found in a system call.
pub fn client_of(subject: Subject) -> Option<Client> {
    Client::find(&Memory::new().ok()?, subject.event, &[])
}

/// Whether a blocked worker can be sampled, which takes `/proc`.
pub fn can_see_system_calls() -> io::Result<()> {
    Blocked::now().map(drop)
}
