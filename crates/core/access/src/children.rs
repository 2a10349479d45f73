//! The children that ibbus's settings ask for on every port.

use alloc::string::String;
use core::fmt;

use ribs_wire::{partitions, pkey};

const MAX_NAME: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Child<'a> {
    /// The hardware ID, without the enumerator.
    pub name: &'a str,
    /// With the membership bit.
    pub pkey: u16,
}

/// As Windows compares hardware IDs.
impl PartialEq for Child<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.pkey == other.pkey && self.name.eq_ignore_ascii_case(other.name)
    }
}

impl<'a> Child<'a> {
    pub const ENUMERATOR: &'static str = "RIBS";
    pub const IPOIB: &'static str = "IPoIB";
    /// The one that every port has.
    pub const DEFAULT: Self = Self { name: Self::IPOIB, pkey: pkey::DEFAULT };

    /// The adapters that the setting `Partitions` adds.
    pub fn of_partitions(
        text: &str,
        mut refuse: impl FnMut(&str, &dyn fmt::Display),
    ) -> impl Iterator<Item = Self> {
        let keys = partitions::parse(text, move |word, fault| refuse(word, &fault));
        keys.map(|pkey| Self { pkey, ..Self::DEFAULT })
    }

    /// What the setting `StaticChild` adds, after [`Self::close_up_colons`].
    pub fn of_static_list(
        text: &'a str,
        mut refuse: impl FnMut(&str, &dyn fmt::Display),
    ) -> impl Iterator<Item = Self> {
        let refuse = move |word: &str, fault| refuse(word, &fault);
        partitions::parse_list(text, Self::DEFAULT, Self::parse, refuse)
    }

    /// Spaces part entries, except beside the colon in one.
    pub fn close_up_colons(mut text: String) -> String {
        while let Some(space) = text.find(" :").or_else(|| Some(text.find(": ")? + 1)) {
            text.remove(space);
        }
        text
    }

    /// `[RIBS\]NAME[:PKEY]`.
    fn parse(text: &'a str) -> Result<Self, Fault> {
        let (id, pkey) = match text.split_once(':') {
            Some((id, pkey)) => (id, partitions::parse_pkey(pkey)?),
            None => (text, pkey::DEFAULT),
        };
        let (enumerator, name) = id.split_once('\\').unwrap_or((Self::ENUMERATOR, id));
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "_-.&".contains(c);
        if !enumerator.eq_ignore_ascii_case(Self::ENUMERATOR) {
            Err(Fault::Enumerator)
        } else if !name.starts_with(|c: char| c.is_ascii_alphabetic())
            || !name.chars().all(is_legal)
            || name.len() > MAX_NAME
        {
            Err(Fault::Name)
        } else {
            let name = if name.eq_ignore_ascii_case(Self::IPOIB) { Self::IPOIB } else { name };
            Ok(Self { name, pkey })
        }
    }
}

/// Why an entry is ignored.
enum Fault {
    List(partitions::Fault),
    Enumerator,
    Name,
}

impl From<partitions::Fault> for Fault {
    fn from(fault: partitions::Fault) -> Self {
        Self::List(fault)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::List(fault) => fault.fmt(f),
            Self::Enumerator => {
                write!(f, r"a child's hardware ID starts with {}\", Child::ENUMERATOR)
            }
            Self::Name => write!(
                f,
                "a name starts with a letter, and has up to {MAX_NAME} letters, digits and _ - . &"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    const PARTS: &[&str] = &[
        "a",
        "A",
        "ipoib",
        "Sixteen_letters.",
        "1",
        "8001",
        "ffff",
        "RIBS\\",
        "\\",
        ":",
        ":",
        " ",
        " ",
        ",",
        "\n",
        "é",
        "*",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_list_gives_legal_ids_that_differ_and_read_back(parts in vec(select(PARTS), 0..200)) {
            let text = Child::close_up_colons(parts.concat());
            let children: Vec<_> = Child::of_static_list(&text, |_, _| ()).collect();
            let mut written = String::new();
            for (index, child @ Child { name, pkey }) in children.iter().enumerate() {
                prop_assert!(*child != Child::DEFAULT && !children[..index].contains(child));
                prop_assert!((1..=MAX_NAME).contains(&name.len()) && *pkey > 0x8000);
                prop_assert!(name.chars().all(|c| c.is_ascii_graphic() && !",\\*".contains(c)));
                written += &format!("ribs\\{name} :  {pkey:#x} ");
            }
            let written = Child::close_up_colons(written);
            let again = Child::of_static_list(&written, |word, fault| panic!("{word}: {fault}"));
            prop_assert_eq!(again.collect::<Vec<_>>(), children);
        }
    }
}
