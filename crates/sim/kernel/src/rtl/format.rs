//! The kernel's dialect of `printf`.

use std::iter::repeat_n;

use crate::{Kernel, abi::*};

/// Bounds a field, as the whole output is cut off far sooner.
const MAX_FIELD: usize = PAGE_SIZE;

struct Parser<'a> {
    k: &'a Kernel,
    template: &'a [u8],
    arguments: *const u64,
    /// The conversions that take wide text when they give no size.
    wide: &'static [u8],
}

/// Expands `template` with the 8-byte slots at `arguments`.
pub(super) fn format(k: &Kernel, template: &[u8], arguments: *const u64) -> Vec<u8> {
    expand(Parser { k, template, arguments, wide: b"CS" })
}

/// The same for a wide template, in which `%s` and `%S` change places.
pub(super) fn format_wide(k: &Kernel, template: &[u16], arguments: *const u64) -> Vec<u16> {
    let template = String::from_utf16_lossy(template);
    let text = expand(Parser { k, template: template.as_bytes(), arguments, wide: b"cs" });
    String::from_utf8_lossy(&text).encode_utf16().collect()
}

fn expand(mut parser: Parser<'_>) -> Vec<u8> {
    let mut output = Vec::new();
    while let Some(&byte) = parser.template.split_off_first() {
        match byte {
            b'%' if !parser.eat("%") => output.extend(parser.field()),
            byte => output.push(byte),
        }
    }
    output
}

impl Parser<'_> {
    fn eat(&mut self, text: &str) -> bool {
        self.template.strip_prefix(text.as_bytes()).map(|rest| self.template = rest).is_some()
    }

    fn argument(&mut self) -> u64 {
        self.arguments = self.arguments.wrapping_add(1);
        self.k.read(self.arguments.wrapping_sub(1))
    }

    fn number(&mut self) -> i32 {
        if self.eat("*") {
            return self.argument() as i32;
        }
        let count = self.template.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let digits = self.template.split_off(..count).unwrap_or_default().iter();
        digits
            .fold(0, |sum: i32, digit| sum.saturating_mul(10).saturating_add((digit - b'0').into()))
    }

    /// Expands what follows a `%`.
    fn field(&mut self) -> Vec<u8> {
        let count = self.template.iter().take_while(|byte| b"-+ #0".contains(byte)).count();
        let flags = self.template.split_off(..count).unwrap_or_default();
        let width = self.number();
        let precision = self.eat(".").then(|| self.number()).and_then(|n| usize::try_from(n).ok());
        let precision = precision.map(|precision| precision.min(MAX_FIELD));
        let sizes = ["I64", "I32", "ll", "hh", "I", "z", "h", "l", "w"];
        let size = sizes.into_iter().find(|size| self.eat(size)).unwrap_or_default();
        let conversion = self.template.split_off_first().copied().unwrap_or(b'%');

        let (prefix, body) = match conversion {
            b'd' | b'i' | b'u' | b'o' | b'x' | b'X' => {
                let (prefix, digits) = integer(self.argument(), conversion, size, flags);
                (prefix, format!("{digits:0>0$}", precision.unwrap_or(0)).into_bytes())
            }
            b'p' => ("", format!("{:016X}", self.argument()).into_bytes()),
            b'c' | b's' | b'Z' | b'C' | b'S' => {
                let wide =
                    matches!(size, "l" | "w") || (self.wide.contains(&conversion) && size != "h");
                ("", self.text(conversion, wide, precision.unwrap_or(MAX_FIELD)))
            }
            _ => self.k.violation(format_args!(
                "debug output does not support the conversion %{}",
                conversion.escape_ascii()
            )),
        };
        let room = (width.unsigned_abs() as usize).min(MAX_FIELD);
        let pad = |byte| repeat_n(byte, room.saturating_sub(prefix.len() + body.len()));
        let (prefix, text) = (prefix.bytes(), body.iter().copied());
        if width < 0 || flags.contains(&b'-') {
            prefix.chain(text).chain(pad(b' ')).collect()
        } else if flags.contains(&b'0') && precision.is_none() {
            prefix.chain(pad(b'0')).chain(text).collect()
        } else {
            pad(b' ').chain(prefix).chain(text).collect()
        }
    }

    fn text(&mut self, conversion: u8, wide: bool, limit: usize) -> Vec<u8> {
        let (k, argument) = (self.k, self.argument());
        if wide {
            k.require_irql("the printing of Unicode text", PASSIVE_LEVEL..=PASSIVE_LEVEL);
        }
        match (conversion, wide) {
            (b'c' | b'C', false) => vec![argument as u8],
            (b'c' | b'C', true) => String::from_utf16_lossy(&[argument as u16]).into(),
            _ if argument == 0 => b"(null)".into(),
            (b'Z', true) => k.read_unicode(argument as *const _).into(),
            (b'Z', false) => {
                let string = k.read(argument as *const ANSI_STRING);
                k.read_bytes(string.Buffer, string.Length.into())
            }
            (_, true) => String::from_utf16_lossy(&k.read_terminated(argument as _, limit)).into(),
            (_, false) => k.read_terminated(argument as *const u8, limit),
        }
    }
}

/// The sign or radix, and the digits.
fn integer(slot: u64, conversion: u8, size: &str, flags: &[u8]) -> (&'static str, String) {
    let unused = match size {
        "I64" | "ll" | "I" | "z" => 0,
        "h" => 48,
        "hh" => 56,
        _ => 32,
    };
    let (unsigned, signed) = (slot << unused >> unused, (slot << unused).cast_signed() >> unused);
    let if_flag = |flag, prefix| flags.contains(&flag).then_some(prefix);
    let radix = |prefix| if_flag(b'#', prefix).filter(|_| unsigned != 0).unwrap_or_default();
    match conversion {
        b'u' => ("", unsigned.to_string()),
        b'o' => (radix("0"), format!("{unsigned:o}")),
        b'x' => (radix("0x"), format!("{unsigned:x}")),
        b'X' => (radix("0X"), format!("{unsigned:X}")),
        _ if signed < 0 => ("-", signed.unsigned_abs().to_string()),
        _ => (if_flag(b'+', "+").or(if_flag(b' ', " ")).unwrap_or_default(), signed.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_stops, run};

    fn expand(k: &Kernel, template: &str, arguments: &[u64]) -> String {
        String::from_utf8(format(k, template.as_bytes(), arguments.as_ptr())).unwrap()
    }

    #[test]
    fn integers_take_windows_sizes() {
        run(|k| {
            let big = 0x1_ffff_fffe;
            let sizes = expand(k, "%ld %lu %I64x %llX %hd %hhu", &[big; 6]);
            assert_eq!(sizes, "-2 4294967294 1fffffffe 1FFFFFFFE -2 254");
            let padded =
                expand(k, "%5d|%-5d|%05d|%#06x|%+.3d|%*d|100%%", &[7, 7, big, 42, 7, 3, 7]);
            assert_eq!(padded, "    7|7    |-0002|0x002a|+007|  7|100%");
            assert_eq!(expand(k, "%p", &[big]), "00000001FFFFFFFE");
        });
    }

    #[test]
    fn strings_are_narrow_wide_or_counted() {
        run(|k| {
            let mut wide: Vec<u16> = "wïde\0".encode_utf16().collect();
            let counted =
                UNICODE_STRING { Length: 4, MaximumLength: 10, Buffer: wide.as_mut_ptr() };
            let (narrow, wide) = (c"narrow".as_ptr() as u64, wide.as_ptr() as u64);
            let arguments = [narrow, 3, narrow, wide, &raw const counted as u64, 0, 65];
            let text = expand(k, "%s %.*s %ws %wZ %s %c", &arguments);
            assert_eq!(text, "narrow nar wïde wï (null) A");
        });
    }

    #[test]
    fn what_windows_forbids_stops() {
        let code = DRIVER_VERIFIER_DETECTED_VIOLATION;
        assert_stops(code, "conversion %f", |k| expand(k, "%f", &[0]));
        assert_stops(code, "Unicode", |k| k.at_irql(DISPATCH_LEVEL, || expand(k, "%ws", &[0])));
    }
}
