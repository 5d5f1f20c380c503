//! Naming a handler from its address.

use std::ffi::{CStr, OsStr};
use std::fmt::{self, Display};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::read::{ReadCache, elf::ElfFile64};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, SymbolKind};

/// Shows as `name (object+0xoffset)`, or as `object+0xoffset` where the name is not known. The
/// offset is the one that addr2line takes. This may read the object's file: for rare lines only.
pub struct Handler(pub usize);

impl Display for Handler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: `Dl_info` is four pointers, and null is a value of each.
        let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
        // SAFETY: dladdr only compares the address, and `info` is writable.
        if unsafe { libc::dladdr(self.0 as *const _, &mut info) } == 0 || info.dli_fname.is_null() {
            return f.write_str("unknown");
        }
        // SAFETY: a loaded object starts with its ELF header.
        let header = unsafe { &*info.dli_fbase.cast::<libc::Elf64_Ehdr>() };
        let bias = if header.e_type == libc::ET_EXEC { 0 } else { info.dli_fbase.addr() };
        let offset = (self.0 - bias) as u64;

        // For the program itself dladdr gives argv[0], which nginx overwrites with its title.
        // SAFETY: getauxval has no preconditions.
        let program_headers = unsafe { libc::getauxval(libc::AT_PHDR) };
        let (file, shown) = if info.dli_fbase.addr() as u64 + header.e_phoff == program_headers {
            (Path::new("/proc/self/exe"), std::env::current_exe().unwrap_or("nginx".into()))
        } else {
            // SAFETY: dladdr returned a C string that lives while the object is loaded.
            let path =
                Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(info.dli_fname) }.to_bytes()));
            (path, path.to_owned())
        };
        let shown = shown.to_string_lossy();
        let shown = shown.escape_debug();

        let name = if info.dli_saddr.addr() == self.0 && !info.dli_sname.is_null() {
            // SAFETY: as for the file's name.
            Some(unsafe { CStr::from_ptr(info.dli_sname) }.to_string_lossy().into_owned())
        } else {
            static_name(file, offset, self.0)
        };
        match name {
            Some(name) => write!(f, "{} ({shown}+{offset:#x})", name.escape_debug()),
            None => write!(f, "{shown}+{offset:#x}"),
        }
    }
}

/// Most handlers are `static`, and so named only in the file's symbol table.
fn static_name(path: &Path, offset: u64, address: usize) -> Option<String> {
    let file = ReadCache::new(File::open(path).ok()?);
    let elf = ElfFile64::<Endianness, _>::parse(&file).ok()?;
    let symbol = elf.symbols().find(|s| s.kind() == SymbolKind::Text && s.address() == offset)?;

    // The file may have been replaced since it was loaded. No name is better than a wrong one.
    let section = elf.section_by_index(symbol.section_index()?).ok()?;
    let position = section.file_range()?.0 + offset.checked_sub(section.address())?;
    let to_page_end = 4096 - address as u64 % 4096;
    let on_disk =
        object::ReadRef::read_bytes_at(&file, position, symbol.size().min(to_page_end)).ok()?;
    // SAFETY: dladdr found the address inside a loaded object, and the bytes stay in its page.
    let loaded = unsafe { std::slice::from_raw_parts(address as *const u8, on_disk.len()) };
    if on_disk == loaded { symbol.name().ok().map(str::to_owned) } else { None }
}
