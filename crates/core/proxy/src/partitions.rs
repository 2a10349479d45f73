//! The setting `Partitions`, as programs read and change it.

use alloc::string::String;

use ibbus::{Result, Status, user::UserPartitions};
use ribs_wire::{
    partitions::{MAX_ENTRIES, parse, parse_pkey, words},
    pkey,
};

use crate::require;

pub fn listed(text: &str) -> UserPartitions {
    let mut list = UserPartitions::default();
    for (place, pkey) in list.pkeys.iter_mut().zip(parse(text, |_, _| ())) {
        *place = pkey;
        list.count += 1;
    }
    list
}

/// The text with or without a partition. Every other entry stays as it was typed, good or bad.
pub fn edited(text: &str, key: u16, present: bool) -> Result<String> {
    let key = key | pkey::FULL_MEMBER;
    require(pkey::partition(key) != 0 && key != pkey::DEFAULT, Status::INVALID_PARAMETER)?;
    let is_it = |word: &str| parse_pkey(word) == Ok(key);
    let is_listed = parse(text, |_, _| ()).any(|listed| listed == key);
    if present {
        let has_room = (listed(text).count as usize) < MAX_ENTRIES;
        require(is_listed || has_room, Status::LIMIT_REACHED)?;
    } else {
        require(words(text).any(is_it), Status::NOT_FOUND)?;
    }
    let digits = [12, 8, 4, 0].map(|shift| char::from_digit(u32::from(key) >> shift & 0xf, 16));
    let mut new = String::new();
    new.try_reserve_exact(text.len() + 1 + digits.len())?;
    words(text).filter(|word| present || !is_it(word)).for_each(|word| new.extend([word, " "]));
    if present && !is_listed {
        new.extend(digits.into_iter().flatten());
    }
    new.truncate(new.trim_end().len());
    Ok(new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_touches_only_its_own_partition() {
        let full = "1 2 3 4 5 6 7 8 9 a b c d e f 10";
        for (text, key, present, expected) in [
            ("", 1, true, Ok("8001")),
            ("0x8002,\nsilly", 0x8abc, true, Ok("0x8002 silly 8abc")),
            ("0x1 2", 0x8001, true, Ok("0x1 2")),
            ("0x1; silly; 8001 2", 1, false, Ok("silly 2")),
            ("2", 1, false, Err(Status::NOT_FOUND)),
            (full, 0x10, true, Ok(full)),
            (full, 0x11, true, Err(Status::LIMIT_REACHED)),
            ("", 0x8000, true, Err(Status::INVALID_PARAMETER)),
            ("ffff", 0x7fff, false, Err(Status::INVALID_PARAMETER)),
        ] {
            assert_eq!(edited(text, key, present), expected.map(String::from), "{text}");
        }
    }
}
