//! What the parsers of text files have in common.

/// The same text as Windows may save it, if `input` is UTF-8 with line feeds alone.
pub fn saved_otherwise(input: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(input).ok().filter(|text| !text.contains(['\r', '\u{feff}']))?;
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    Some(match input.len() % 3 {
        0 => marked.into_bytes(),
        1 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    })
}

/// A refusal cannot drive a terminal, and names no line that the input lacks.
pub fn check_refusal(input: &[u8], message: &str, line: Option<usize>) {
    assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
    let lines = memchr::memchr2_iter(b'\n', b'\r', input).count() + 1;
    assert!(line.is_none_or(|line| (1..=lines).contains(&line)), "{message}");
}
