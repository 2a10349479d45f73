//! Text from the fabric in each form of output, and the names of link parameters.

use ribs_wire::{
    LinkSpeed,
    smp::{PhysicalState, PortInfo, PortState},
};
use serde_json::Value;

/// A field that is padded with NULs, whatever is in it.
pub fn decode(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// For a terminal: with `?` for whatever would drive it, end the line, reorder it or not be seen.
pub fn plain(text: &str) -> String {
    let is_active = |c: char| {
        c.is_control()
            || matches!(c, '\u{ad}' | '\u{61c}' | '\u{180e}' | '\u{200b}'..='\u{200f}')
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
            || matches!(c, '\u{fff9}'..='\u{fffb}' | '\u{fffe}' | '\u{ffff}')
            || matches!(c, '\u{e0000}'..='\u{e007f}')
    };
    text.replace(is_active, "?")
}

/// In quotes, for a format that has no escapes.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", plain(text).replace('"', "'"))
}

/// For the inside of a Graphviz label, in which both backslashes and entities have meanings.
pub fn graphviz(text: &str) -> String {
    plain(text).replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;")
}

/// For an attribute or an element, in ASCII.
pub fn xml(text: &str) -> String {
    let escape = |c: char| match c {
        '<' | '>' | '&' | '"' | '\'' | '\u{80}'.. => format!("&#{};", u32::from(c)),
        _ => c.into(),
    };
    plain(text).chars().map(escape).collect()
}

/// One line of printable ASCII, which no terminal or code page can misread. Strings are exact.
pub fn json(value: &Value) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).into(),
        _ => format!("\\u{unit:04x}"),
    };
    value.to_string().encode_utf16().map(escape).collect()
}

pub fn firmware([major, minor, subminor]: [u16; 3]) -> String {
    format!("{major}.{minor}.{subminor}")
}

pub fn pkey(pkey: u16) -> String {
    format!("{pkey:#06x}")
}

pub fn rate(mbps: u32) -> String {
    format!("{} Gb/s", f64::from(mbps) / 1000.0)
}

pub fn state(info: &PortInfo) -> &'static str {
    match info.port_state() {
        PortState::DOWN => "Down",
        PortState::INIT => "Initializing",
        PortState::ARMED => "Armed",
        PortState::ACTIVE => "Active",
        _ => "Unknown",
    }
}

pub fn physical_state(info: &PortInfo) -> &'static str {
    match info.physical_state() {
        PhysicalState::SLEEP => "Sleep",
        PhysicalState::POLLING => "Polling",
        PhysicalState::DISABLED => "Disabled",
        PhysicalState::TRAINING => "Training",
        PhysicalState::LINK_UP => "LinkUp",
        PhysicalState::ERROR_RECOVERY => "LinkErrorRecovery",
        _ => "Unknown",
    }
}

pub fn width(info: &PortInfo) -> String {
    /// From a later release of the specification.
    const X2: u8 = 16;
    let width = info.link_width_active();
    width.lanes().or((width.0 == X2).then_some(2)).map_or("?x".into(), |lanes| format!("{lanes}x"))
}

pub fn speed(info: &PortInfo) -> &'static str {
    // LinkSpeedExtActive, which is reserved in release 1.2.1, overrides the older field.
    match (info.0[62] >> 4, info.link_speed_active()) {
        (1, _) => "FDR",
        (2, _) => "EDR",
        (4, _) => "HDR",
        (8, _) => "NDR",
        (0, LinkSpeed::SDR) => "SDR",
        (0, LinkSpeed::DDR) => "DDR",
        (0, LinkSpeed::QDR) => "QDR",
        _ => "?",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_printable_ascii_and_keeps_every_character() {
        let text: String = ('\0'..='\u{2100}').chain(['\u{ffff}', '😀']).collect();
        let printed = json(&text.as_str().into());
        assert!(printed.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), text);
    }

    #[test]
    fn only_what_is_not_text_is_replaced() {
        assert_eq!(plain(&decode(b"a\x1b[2J\r\n\xff\0b")), "a?[2J??\u{fffd}");
        assert_eq!(plain("é\u{9b}\u{202e}\u{2066}\u{2028}שלום"), "é????שלום");
        assert_eq!(xml("<a b='\"'>&é\u{ffff}\0"), "&#60;a b=&#39;&#34;&#39;&#62;&#38;&#233;??");
    }
}
