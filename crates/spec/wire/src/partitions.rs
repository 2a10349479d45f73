//! Lists of partitions, as people type them into a setting.

use crate::pkey;

/// In any list.
pub const MAX_ENTRIES: usize = 16;

/// Why an entry is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("a P_Key is a hexadecimal number up to FFFF")]
    Pkey,
    #[error("0 and 8000 name no partition")]
    NoPartition,
    #[error("the limit is {MAX_ENTRIES} entries")]
    TooMany,
}

/// The keys of the partitions, other than the default one, that `text` names.
pub fn parse(text: &str, refuse: impl FnMut(&str, Fault)) -> impl Iterator<Item = u16> {
    parse_list(text, pkey::DEFAULT, parse_pkey, refuse)
}

/// With the membership bit, as a port's table decides the membership.
pub fn parse_pkey(text: &str) -> Result<u16, Fault> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    match u16::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+')) {
        Some(key) if pkey::partition(key) == 0 => Err(Fault::NoPartition),
        Some(key) => Ok(key | pkey::FULL_MEMBER),
        None => Err(Fault::Pkey),
    }
}

/// The entries of a list, good or bad.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c.is_whitespace() || c.is_control() || ",;\"".contains(c);
    text.split(is_separator).filter(|word| !word.is_empty())
}

/// The good entries of a list, each once and without the one that is `implied` anyway. `refuse`
/// hears of the bad ones before this returns.
pub fn parse_list<'a, T: Copy + PartialEq, F: From<Fault>>(
    text: &'a str,
    implied: T,
    parse: impl Fn(&'a str) -> Result<T, F>,
    mut refuse: impl FnMut(&str, F),
) -> impl Iterator<Item = T> {
    let mut entries = [None; MAX_ENTRIES];
    for word in words(text) {
        match parse(word) {
            Ok(entry) if entry == implied || entries.contains(&Some(entry)) => {}
            Ok(entry) => match entries.iter_mut().find(|place| place.is_none()) {
                Some(place) => *place = Some(entry),
                None => refuse(word, Fault::TooMany.into()),
            },
            Err(fault) => refuse(word, fault),
        }
    }
    entries.into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    /// A word, and what it means.
    fn entry() -> impl Strategy<Value = (String, Result<u16, Fault>)> {
        let key = prop_oneof![0..24u16, 0x7ff8..0x8018u16, any::<u16>()];
        let spelled = (key, 0..4usize).prop_map(|(key, style)| {
            let words = [
                format!("{key:x}"),
                format!("{key:#x}"),
                format!("0X{key:X}"),
                format!("{key:06X}"),
            ];
            let meaning = Some(key | 0x8000).filter(|&key| key != 0x8000);
            (words[style].clone(), meaning.ok_or(Fault::NoPartition))
        });
        let wrong = select(&["10000", "-1", "+1", "0x+1", "0x", "8001h", "8001:2", "８001"][..]);
        prop_oneof![8 => spelled, 1 => wrong.prop_map(|word| (word.into(), Err(Fault::Pkey)))]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_entry_is_taken_once_or_refused_with_its_cause(
            list in vec((entry(), select(&[" ", ", ", ";", "\r\n", "\" \"", "\u{1a}"][..])), 0..40),
        ) {
            let (mut text, mut keys, mut refusals) = (String::new(), Vec::new(), Vec::new());
            for ((word, meaning), separator) in list {
                text += &(word.clone() + separator);
                match meaning {
                    Ok(key) if key == 0xffff || keys.contains(&key) => {}
                    Ok(_) if keys.len() == 16 => refusals.push((word, Fault::TooMany)),
                    Ok(key) => keys.push(key),
                    Err(fault) => refusals.push((word, fault)),
                }
            }
            let mut heard = Vec::new();
            let parsed: Vec<_> = parse(&text, |word, fault| heard.push((word.into(), fault))).collect();
            prop_assert_eq!((parsed, heard), (keys, refusals));
        }
    }
}
