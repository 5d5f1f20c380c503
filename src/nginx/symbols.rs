//! Naming code from its address. A name is right or absent.
//!
//! It comes from the exported symbols, from the symbol table of the object's file, or from the
//! debug file with the object's build id. A symbol names only addresses within its size.

use std::ffi::CStr;
use std::fmt::{self, Display};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use object::read::{ReadCache, ReadRef, elf::ElfFile64};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, SymbolKind};
use rustc_hash::FxHashMap;

use super::objects::with_object;
use super::text::Text;

/// The most of a name that is shown.
const NAME_LIMIT: usize = 80;

/// Where distributions install debug files.
const DEBUG_FILES: &str = "/usr/lib/debug/.build-id";

/// Shows as `name (/path/of/object+0xoffset)`, or without the name where that is not known. This
/// may read files: for rare lines only.
pub struct Handler(pub usize);

impl Display for Handler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(code) = Symbols::default().find(self.0) else { return f.write_str("unknown") };
        let place = format!("{}+{:#x}", Text::path(&code.object), code.offset);
        match code.name {
            Some(name) => write!(f, "{name} ({place})"),
            None => f.write_str(&place),
        }
    }
}

/// An address in a loaded object. Shows as its name, or else as `object+0xoffset`.
pub struct Code {
    pub name: Option<String>,
    pub object: PathBuf,
    offset: usize,
}

impl Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let file = Text::path(Path::new(self.object.file_name().unwrap_or_default()));
        match &self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "{file:.NAME_LIMIT$}+{:#x}", self.offset),
        }
    }
}

/// Finds names, and reads each file once.
#[derive(Default)]
pub struct Symbols {
    files: FxHashMap<PathBuf, Option<ReadCache<File>>>,
}

impl Symbols {
    /// `None` for an address in no object, such as one in code that was compiled at run time.
    pub fn find(&mut self, address: usize) -> Option<Code> {
        let (path, bias, build_id) = with_object(address, |object| {
            Some((object.path.to_owned(), object.bias, object.build_id().map(<[u8]>::to_vec)))
        })?;
        let offset = address.wrapping_sub(bias);
        let (file, object) = if path.as_os_str().is_empty() {
            ("/proc/self/exe".into(), std::env::current_exe().unwrap_or("nginx".into()))
        } else {
            (path.clone(), path)
        };
        let name = exported_name(address)
            .or_else(|| self.name_in_own_file(file, bias, offset))
            .or_else(|| self.name_in_debug_file(&build_id?, offset));
        Some(Code { name, object, offset })
    }

    /// A handler's name or place, or `other` if it is in no object.
    pub fn handler(&mut self, address: usize) -> String {
        self.find(address).map_or("other".into(), |code| code.to_string())
    }

    /// Most handlers are `static`, and so named only in a file's symbol table.
    fn name_in_own_file(&mut self, path: PathBuf, bias: usize, offset: usize) -> Option<String> {
        let file = self.open(path)?;
        let elf = Elf::parse(file).ok()?;
        let (name, span) = function_at(&elf, offset)?;

        // The file may have been replaced since it was loaded, so compare the function's code.
        let holds_it =
            |start: u64, size: u64| span.start.checked_sub(start).filter(|&skip| skip < size);
        let position = elf.sections().find_map(|section| {
            section.file_range()?.0.checked_add(holds_it(section.address(), section.size())?)
        })?;
        let on_disk = file.read_bytes_at(position, span.end - span.start).ok()?;
        let start = bias.wrapping_add(span.start as usize);
        with_object(start, |object| Some(object.constant_bytes(start)?.starts_with(on_disk)))?
            .then_some(name)
    }

    fn name_in_debug_file(&mut self, build_id: &[u8], offset: usize) -> Option<String> {
        let hex: Vec<String> = build_id.iter().map(|byte| format!("{byte:02x}")).collect();
        let (directory, rest) = hex.split_first()?;
        let path = format!("{DEBUG_FILES}/{directory}/{}.debug", rest.concat());
        let elf = Elf::parse(self.open(path.into())?).ok()?;
        (elf.build_id().ok()?? == build_id).then_some(function_at(&elf, offset)?.0)
    }

    fn open(&mut self, path: PathBuf) -> Option<&ReadCache<File>> {
        let open = |path: &PathBuf| File::open(path).ok().map(ReadCache::new);
        self.files.entry(path).or_insert_with_key(open).as_ref()
    }
}

type Elf<'a> = ElfFile64<'a, Endianness, &'a ReadCache<File>>;

fn function_at(elf: &Elf, offset: usize) -> Option<(String, Range<u64>)> {
    elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text).find_map(|symbol| {
        let span = symbol.address()..symbol.address().checked_add(symbol.size())?;
        let symbol = span.contains(&(offset as u64)).then_some(symbol)?;
        Some((readable(symbol.name_bytes().ok()?), span))
    })
}

/// This needs no file, so it works in a chroot and after an upgrade has replaced the files.
pub fn exported_name(address: usize) -> Option<String> {
    // SAFETY: `Dl_info` is four pointers, and null is a value of each.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: dladdr only compares the address with symbols' ranges, and `info` is writable.
    unsafe { libc::dladdr(std::ptr::without_provenance(address), &mut info) };
    // Another thread may unload the object at any time, except while it is borrowed.
    let name = info.dli_sname.addr();
    with_object(name, |object| {
        Some(readable(CStr::from_bytes_until_nul(object.constant_bytes(name)?).ok()?.to_bytes()))
    })
}

fn readable(symbol: &[u8]) -> String {
    let name = format!("{:#}", rustc_demangle::demangle(&String::from_utf8_lossy(symbol)));
    format!("{:.NAME_LIMIT$}", Text(name.as_bytes()))
}
