//! Other people's text, made safe for a line of the log.

use std::fmt::{self, Display, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Shows with quotes, backslashes and all that is not printable ASCII as `\xHH`, as the access
/// log does. What does not fit the format's precision is replaced with `...`.
pub struct Text<'a>(pub &'a [u8]);

impl Text<'_> {
    pub fn path(path: &Path) -> Text<'_> {
        Text(path.as_os_str().as_bytes())
    }
}

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut room = f.precision().unwrap_or(usize::MAX);
        for &byte in self.0 {
            let is_plain = matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
            let Some(left) = room.checked_sub(if is_plain { 1 } else { r"\xHH".len() }) else {
                return f.write_str("...");
            };
            room = left;
            if is_plain { f.write_char(byte.into()) } else { write!(f, "\\x{byte:02X}") }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_end_its_field_or_its_line() {
        assert_eq!(Text(b"a \"b\"\\\n\x1b\xff").to_string(), r"a \x22b\x22\x5C\x0A\x1B\xFF");
    }

    #[test]
    fn it_is_cut_between_escapes() {
        assert_eq!(format!("{:.7}", Text(b"a\n\n")), r"a\x0A...");
        assert_eq!(format!("{:.3}", Text(b"abc")), "abc");
    }
}
