//! The driver store, and the installation of a device from the package that fits it best.

mod setting;
#[cfg(test)]
pub(crate) mod tests;

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use ribs_package::{
    Package,
    inf::{self, DriverVer, Model, Position, RegistryEntry},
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
    package: Rc<Package>,
    pub model: Model,
    pub software_key: Key,
    /// The indices of the machine's settings that the device has been given.
    settings_applied: RefCell<BTreeSet<usize>>,
}

/// Gives the store's copy, of which it keeps one however often a package is added.
pub(crate) fn add_to_store(k: &Kernel, package: Package) -> Rc<Package> {
    let (name, version) = (&package.inf_name, package.inf.driver_ver);
    let files = package.inf.files();
    let is_same = |known: &&Rc<Package>| {
        files.iter().chain([&&**name]).all(|file| known.file(file) == package.file(file))
    };
    if let Some(known) = k.setup.store.borrow().iter().find(is_same) {
        return Rc::clone(known);
    }
    let files = files.join(", ");
    k.log(Topic::Setup, format_args!("installed {name} ({files}), DriverVer {version}"));
    let package = Rc::new(package);
    k.setup.store.borrow_mut().push(Rc::clone(&package));
    package
}

pub(crate) fn fits(package: &Package, device: &Identity) -> bool {
    best_model(package, device).is_some()
}

pub(crate) fn newest_for(k: &Kernel, id: &str) -> Option<Rc<Package>> {
    let store = k.setup.store.borrow();
    let has_id = |package: &&Rc<Package>| {
        let mut ids = package.inf.models.iter().flat_map(|model| &model.ids);
        ids.any(|own| own.eq_ignore_ascii_case(id))
    };
    store.iter().filter(has_id).max_by_key(|package| package.inf.driver_ver).cloned()
}

pub(crate) fn installation(k: &Kernel, device: &Identity) -> Option<Rc<Installation>> {
    k.setup.installations.borrow().get(&device.instance_path.to_uppercase()).cloned()
}

/// Installs the device if it is new, and gives the services of its stack, bottom up. `None` if no
/// package fits it.
pub(crate) fn configure(k: &Kernel, device: &Identity) -> Option<Vec<String>> {
    let installation = installation(k, device).or_else(|| install(k, device))?;
    let (install, hardware_key) = (&installation.model.install, device.hardware_key());
    let mut applied = installation.settings_applied.borrow_mut();
    for (index, setting) in k.setup.settings.borrow().iter().enumerate() {
        if !applied.contains(&index)
            && setting.apply(&mut k.hive(), install, &hardware_key, &installation.software_key)
        {
            applied.insert(index);
        }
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
    let image = k.load_image(&file, bytes, pdb).map_err(|error| format!("{file}: {error}"))?;
    let versions = k.setup.store.borrow().iter().filter(|it| it.file(&file).is_some()).count();
    if versions > 1 {
        k.log(Topic::Setup, format_args!("{file} is from DriverVer {}", package.inf.driver_ver));
    }
    Ok(image)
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

/// How well a package suits a device; lower is better.
type Score = (usize, Reverse<DriverVer>);

fn best_model<'a>(package: &'a Package, device: &Identity) -> Option<(Score, &'a Model)> {
    let version = Reverse(package.inf.driver_ver);
    let models = package.inf.models.iter();
    let scored = models.filter_map(|model| Some(((rank(device, &model.ids)?, version), model)));
    scored.min_by_key(|&(score, _)| score)
}

/// Whether a package fits a device better than the one that it has, if it has any.
pub(crate) fn is_better(k: &Kernel, package: &Package, device: &Identity) -> bool {
    let score = |package: &Package| best_model(package, device).map(|(score, _)| score);
    let present = installation(k, device).and_then(|it| score(&it.package));
    score(package).is_some_and(|offered| present.is_none_or(|present| offered < present))
}

fn install(k: &Kernel, device: &Identity) -> Option<Rc<Installation>> {
    let store = k.setup.store.borrow();
    let scored = store.iter().filter_map(|it| Some((best_model(it, device)?.0, it)));
    install_from(k, scored.min_by_key(|&(score, _)| score)?.1, device);
    installation(k, device)
}

/// Installs a device, over what its keys hold, and names the services whose image that replaces.
pub(crate) fn install_from(k: &Kernel, package: &Rc<Package>, device: &Identity) -> Vec<String> {
    let Some((_, model)) = best_model(package, device) else { return Vec::new() };
    let earlier = installation(k, device);
    let mut hive = k.hive();
    let class = Key::control_set(r"Control\Class").join(&package.inf.class_guid);
    let kept = earlier.as_ref().map(|it| it.software_key.clone());
    let software_key =
        kept.filter(|key| key.parent().as_ref() == Some(&class)).unwrap_or_else(|| {
            let mut numbered = (0..).map(|number| class.join(&format!("{number:04}")));
            numbered.find(|key| !hive.exists(key)).expect("the numbers do not end")
        });
    hive.set(&software_key, "DriverDesc", Value::string(&model.description));
    add_reg(&mut hive, &software_key, &model.install.software_key);
    if package.inf.class.eq_ignore_ascii_case("Net") {
        set_keyword_defaults(&mut hive, &software_key, &model.install.software_key);
    }
    for filters in ["LowerFilters", "UpperFilters"] {
        hive.remove(&device.hardware_key(), filters);
    }
    add_reg(&mut hive, &device.hardware_key(), &model.install.hardware_key);
    let mut replaced = Vec::new();
    for service in &model.install.services {
        let key = Key::service(&service.name);
        hive.set(&key, "Start", Value::dword(service.start_type));
        add_reg(&mut hive, &key, &service.key);
        let binary = (Rc::clone(package), service.binary.clone());
        let before = k.setup.binaries.borrow_mut().insert(service.name.to_uppercase(), binary);
        if before.is_some_and(|(before, _)| !Rc::ptr_eq(&before, package)) {
            replaced.push(service.name.clone());
        }
    }

    let path = &device.instance_path;
    k.log(
        Topic::Setup,
        format_args!("{} chosen for {path}: {}", package.inf_name, model.description),
    );
    let installation = Installation {
        package: Rc::clone(package),
        model: model.clone(),
        software_key,
        settings_applied: earlier.map(|it| it.settings_applied.clone()).unwrap_or_default(),
    };
    k.setup.installations.borrow_mut().insert(path.to_uppercase(), Rc::new(installation));
    replaced
}

/// Deletes a device's keys. Its services and its package stay.
pub(crate) fn uninstall(k: &Kernel, device: &Identity) {
    let installed = k.setup.installations.borrow_mut().remove(&device.instance_path.to_uppercase());
    installed.inspect(|installation| k.hive().delete(&installation.software_key));
    k.hive().delete(&device.hardware_key());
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
