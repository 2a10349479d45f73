//! The driver store, and the installation of a device from the package that fits it best.

mod setting;
#[cfg(test)]
pub(crate) mod tests;

use std::{cell::RefCell, cmp::Reverse, collections::BTreeMap, rc::Rc};

use ribs_package::{
    Package,
    inf::{self, Model, Position, RegistryEntry},
};
use ribs_sim_base::Topic;

pub use self::setting::{Setting, SettingError};
use crate::{
    ImageId, Kernel,
    pnp::Identity,
    registry::{Hive, Key, REG_EXPAND_SZ, Value},
};

ribs_wdk_abi::constants! { u32: REG_BINARY, SERVICE_DISABLED; }

#[derive(Default)]
pub(crate) struct State {
    store: RefCell<Vec<Rc<Package>>>,
    /// The package and file of each service, by its name in upper case.
    binaries: RefCell<BTreeMap<String, (Rc<Package>, String)>>,
    /// By instance path in upper case. They outlive their devices' visits, as the keys do.
    installations: RefCell<BTreeMap<String, Rc<Installation>>>,
    settings: RefCell<Vec<Setting>>,
}

/// What a device was installed with.
pub(crate) struct Installation {
    pub model: Model,
    pub software_key: Key,
}

pub(crate) fn add_to_store(k: &Kernel, package: Package) {
    let (name, version) = (&package.inf_name, package.inf.driver_ver);
    let files = package.inf.files().join(", ");
    k.log(Topic::Setup, format_args!("installed {name} ({files}), DriverVer {version}"));
    k.setup.store.borrow_mut().push(Rc::new(package));
}

pub(crate) fn installation(k: &Kernel, device: &Identity) -> Option<Rc<Installation>> {
    k.setup.installations.borrow().get(&device.instance_path.to_uppercase()).cloned()
}

/// Installs the device if it is new, and gives the services of its stack, bottom up. `None` if no
/// package fits it.
pub(crate) fn configure(k: &Kernel, device: &Identity) -> Option<Vec<String>> {
    let installation = installation(k, device).or_else(|| install(k, device))?;
    let (install, hardware_key) = (&installation.model.install, device.hardware_key());
    for setting in k.setup.settings.borrow().iter() {
        setting.apply(&mut k.hive(), install, &hardware_key, &installation.software_key);
    }
    let filters = |position, list| {
        let listed = k.hive().get(&hardware_key, list).and_then(|value| value.as_strings());
        let declared = install.filters.iter().filter(move |filter| filter.position == position);
        listed.into_iter().flatten().chain(declared.map(|filter| filter.service.clone()))
    };
    let function = install.services.iter().filter(|service| service.is_function_driver);
    let services = filters(Position::Lower, "LowerFilters")
        .chain(function.map(|service| service.name.clone()))
        .chain(filters(Position::Upper, "UpperFilters"));
    Some(services.collect())
}

/// Maps the image of a service, from the bytes that were verified.
pub(crate) fn load(k: &Kernel, service: &str) -> Result<ImageId, String> {
    let binary = k.setup.binaries.borrow().get(&service.to_uppercase()).cloned();
    let (package, file) = binary.ok_or("no package added such a service")?;
    if k.hive().get(&Key::service(service), "Start") == Some(Value::dword(SERVICE_DISABLED)) {
        return Err("the service is disabled".into());
    }
    let bytes = package.file(&file).ok_or_else(|| format!("the package has no {file}"))?;
    let pdb = Some(package.folder.join(&file).with_extension("pdb")).filter(|pdb| pdb.is_file());
    k.load_image(&file, bytes, pdb).map_err(|error| format!("{file}: {error}"))
}

/// The identifier score of a model's IDs for a device; lower is better.
fn rank(device: &Identity, model_ids: &[String]) -> Option<usize> {
    let position =
        |ids: &[String], id: &str| ids.iter().position(|own| own.eq_ignore_ascii_case(id));
    let scores = model_ids.iter().enumerate().filter_map(|(index, id)| {
        let as_hardware = position(&device.hardware_ids, id);
        match (index, as_hardware, position(&device.compatible_ids, id)) {
            (0, Some(at), _) => Some(at),
            (_, Some(at), _) => Some(0x1000 + at),
            (0, None, Some(at)) => Some(0x2000 + at),
            (_, None, at) => Some(0x3000 + at? + 0x100 * (index - 1)),
        }
    });
    scores.min()
}

fn install(k: &Kernel, device: &Identity) -> Option<Rc<Installation>> {
    let store = k.setup.store.borrow();
    let models = store
        .iter()
        .flat_map(|package| package.inf.models.iter().map(move |model| (package, model)));
    let (_, package, model) = models
        .filter_map(|(package, model)| Some((rank(device, &model.ids)?, package, model)))
        .min_by_key(|&(rank, package, _)| (rank, Reverse(package.inf.driver_ver)))?;

    let mut hive = k.hive();
    let class = Key::control_set(r"Control\Class").join(&package.inf.class_guid);
    let mut numbered = (0..).map(|number| class.join(&format!("{number:04}")));
    let software_key = numbered.find(|key| !hive.exists(key))?;
    hive.set(&software_key, "DriverDesc", Value::string(&model.description));
    add_reg(&mut hive, &software_key, &model.install.software_key);
    if package.inf.class.eq_ignore_ascii_case("Net") {
        set_keyword_defaults(&mut hive, &software_key, &model.install.software_key);
    }
    add_reg(&mut hive, &device.hardware_key(), &model.install.hardware_key);
    for service in &model.install.services {
        let key = Key::service(&service.name);
        hive.set(&key, "Start", Value::dword(service.start_type));
        add_reg(&mut hive, &key, &service.key);
        let binary = (Rc::clone(package), service.binary.clone());
        k.setup.binaries.borrow_mut().insert(service.name.to_uppercase(), binary);
    }

    let path = &device.instance_path;
    k.log(
        Topic::Setup,
        format_args!("{} chosen for {path}: {}", package.inf_name, model.description),
    );
    let installation = Rc::new(Installation { model: model.clone(), software_key });
    k.setup.installations.borrow_mut().insert(path.to_uppercase(), Rc::clone(&installation));
    Some(installation)
}

fn add_reg(hive: &mut Hive, root: &Key, entries: &[RegistryEntry]) {
    for entry in entries {
        let key = root.join(&entry.subkey);
        hive.create(&key);
        let existing = hive.get(&key, &entry.name);
        let value = match &entry.value {
            None => continue,
            Some(_) if entry.keep_existing && existing.is_some() => continue,
            Some(inf::Value::String(text)) => Value::string(text),
            Some(inf::Value::ExpandString(text)) => {
                Value { kind: REG_EXPAND_SZ, ..Value::string(text) }
            }
            Some(inf::Value::Dword(number)) => Value::dword(*number),
            Some(inf::Value::Binary(data)) => Value { kind: REG_BINARY, data: data.clone() },
            Some(inf::Value::MultiString(added)) if entry.append => {
                let mut texts = existing.and_then(|value| value.as_strings()).unwrap_or_default();
                for text in added {
                    if !texts.iter().any(|old| old.eq_ignore_ascii_case(text)) {
                        texts.push(text.clone());
                    }
                }
                Value::strings(&texts)
            }
            Some(inf::Value::MultiString(texts)) => Value::strings(texts),
        };
        hive.set(&key, &entry.name, value);
    }
}

/// The network keyword that an entry under `Ndi\params` describes.
fn keyword(entry: &RegistryEntry) -> Option<&str> {
    let (prefix, keyword) = entry.subkey.rsplit_once('\\')?;
    prefix.eq_ignore_ascii_case(r"Ndi\params").then_some(keyword)
}

/// The Net class gives each keyword that is not optional its default.
fn set_keyword_defaults(hive: &mut Hive, root: &Key, entries: &[RegistryEntry]) {
    for (entry, keyword) in entries.iter().filter_map(|entry| Some((entry, keyword(entry)?))) {
        let description = root.join(&entry.subkey);
        let is_optional = hive.get(&description, "Optional") == Some(Value::string("1"));
        if let (Some(default), None, false) =
            (hive.get(&description, "Default"), hive.get(root, keyword), is_optional)
        {
            hive.set(root, keyword, default);
        }
    }
}
