//! The program and the shared objects that are loaded in this process.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::{Elf64_Phdr, dl_phdr_info};
use object::NativeEndian;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;

/// An object, which cannot be unloaded while this is borrowed.
pub struct Object<'a> {
    /// What is added to an address in its file to give the address in memory.
    pub bias: usize,
    /// Empty for the program itself.
    pub path: &'a Path,
    segments: &'a [Elf64_Phdr],
}

impl Object<'_> {
    /// The bytes from `address` to the end of its segment, if that is one that nobody writes.
    pub fn constant_bytes(&self, address: usize) -> Option<&[u8]> {
        let (segment, skip) = self.segment_of(address)?;
        let is_constant = segment.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R;
        let start = std::ptr::with_exposed_provenance(address);
        // SAFETY: the loader mapped the whole segment readable, and it stays while `self` does.
        is_constant
            .then(|| unsafe { std::slice::from_raw_parts(start, segment.p_memsz as usize - skip) })
    }

    /// The address of the index of its unwinding tables.
    pub fn eh_frame_hdr(&self) -> Option<usize> {
        self.of_type(libc::PT_GNU_EH_FRAME).next().map(|segment| self.start_of(segment))
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.of_type(libc::PT_NOTE).find_map(|segment| {
            let data =
                self.constant_bytes(self.start_of(segment))?.get(..segment.p_memsz as usize)?;
            NoteIterator::<FileHeader64<NativeEndian>>::new(NativeEndian, segment.p_align, data)
                .ok()?
                .map_while(Result::ok)
                .find(|note| {
                    note.name() == ELF_NOTE_GNU && note.n_type(NativeEndian) == NT_GNU_BUILD_ID
                })
                .map(|note| note.desc())
        })
    }

    /// The segment that holds `address`, and how far into it that is.
    fn segment_of(&self, address: usize) -> Option<(&Elf64_Phdr, usize)> {
        self.of_type(libc::PT_LOAD)
            .map(|segment| (segment, address.wrapping_sub(self.start_of(segment))))
            .find(|&(segment, skip)| skip < segment.p_memsz as usize)
    }

    fn of_type(&self, kind: u32) -> impl Iterator<Item = &Elf64_Phdr> {
        self.segments.iter().filter(move |segment| segment.p_type == kind)
    }

    fn start_of(&self, segment: &Elf64_Phdr) -> usize {
        self.bias.wrapping_add(segment.p_vaddr as usize)
    }
}

/// Calls `read` with the object that holds `address`. The loader's list is locked meanwhile, so
/// `read` should be brief.
pub fn with_object<T>(address: usize, mut read: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(&Object) -> bool;

    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded object, with a name and its program headers, and
        // passes on the pointer that it was given below.
        let (object, visitor) = unsafe {
            let object = Object {
                bias: (*info).dlpi_addr as usize,
                path: Path::new(OsStr::from_bytes(CStr::from_ptr((*info).dlpi_name).to_bytes())),
                segments: std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
            };
            (object, &mut *visitor.cast::<Visitor>())
        };
        visitor(&object).into()
    }

    let mut result = None;
    let mut visitor: Visitor = &mut |object| {
        let holds_it = object.segment_of(address).is_some();
        if holds_it {
            result = read(object);
        }
        holds_it
    };
    // SAFETY: `visit` takes its last argument for a `Visitor`, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
    result
}
