//! Settings that override what an INF writes, as an administrator would.

use std::{fmt, str::FromStr};

use ribs_package::inf::{self, Install, RegistryEntry};

use super::keyword;
use crate::{
    Machine,
    registry::{Hive, Key, Value},
};

/// `NAME=VALUE`, for a value that an INF writes to a device's keys or declares under `Ndi\params`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    name: String,
    value: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error("a setting is written NAME=VALUE")]
    Syntax,
    #[error("no installed package has a setting named {0:?}")]
    Unknown(String),
    #[error("{name} takes a number from 0 to 4294967295, not {value:?}")]
    NotANumber { name: String, value: String },
}

impl FromStr for Setting {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        let parts = text.split_once('=').filter(|(name, _)| !name.trim().is_empty());
        let (name, value) = parts.ok_or(SettingError::Syntax)?;
        Ok(Self { name: name.trim().into(), value: value.trim().into() })
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value)
    }
}

/// Where a setting goes, below a device's hardware or software key.
struct Place<'a> {
    subkey: &'a str,
    value: Result<Value, SettingError>,
}

impl Setting {
    fn number(&self) -> Result<Value, SettingError> {
        let Self { name, value } = self.clone();
        let number = match value.strip_prefix("0x").or(value.strip_prefix("0X")) {
            Some(digits) => u32::from_str_radix(digits, 16),
            None => value.parse(),
        };
        number.map(Value::dword).map_err(|_| SettingError::NotANumber { name, value })
    }

    /// The value keeps the type that the INF gives it.
    fn places<'a>(&'a self, entries: &'a [RegistryEntry]) -> impl Iterator<Item = Place<'a>> {
        entries.iter().filter_map(|entry| {
            let (subkey, name) =
                keyword(entry).map_or((&*entry.subkey, &*entry.name), |name| ("", name));
            let value = match (keyword(entry), &entry.value) {
                (Some(_), _) | (None, Some(inf::Value::String(_))) => {
                    Ok(Value::string(&self.value))
                }
                (None, Some(inf::Value::Dword(_))) => self.number(),
                _ => return None,
            };
            name.eq_ignore_ascii_case(&self.name).then_some(Place { subkey, value })
        })
    }

    /// Tells whether `install` has such a setting.
    pub(super) fn apply(
        &self,
        hive: &mut Hive,
        install: &Install,
        hardware: &Key,
        software: &Key,
    ) -> bool {
        let mut is_known = false;
        for (key, entries) in [(hardware, &install.hardware_key), (software, &install.software_key)]
        {
            for Place { subkey, value } in self.places(entries) {
                value.into_iter().for_each(|value| hive.set(&key.join(subkey), &self.name, value));
                is_known = true;
            }
        }
        is_known
    }
}

impl Machine {
    /// Overrides a setting of the installed packages, once for each device, when it next gets
    /// drivers that have it. A running device must be disabled and enabled.
    pub fn set(&self, setting: &Setting) -> Result<(), SettingError> {
        let store = self.kernel.setup.store.borrow();
        let installs =
            store.iter().flat_map(|package| &package.inf.models).map(|model| &model.install);
        let keys = installs.flat_map(|install| [&install.hardware_key, &install.software_key]);
        let values = keys.flat_map(|entries| setting.places(entries)).map(|place| place.value);
        if values.collect::<Result<Vec<_>, _>>()?.is_empty() {
            return Err(SettingError::Unknown(setting.name.clone()));
        }
        self.kernel.setup.settings.borrow_mut().push(setting.clone());
        Ok(())
    }
}
