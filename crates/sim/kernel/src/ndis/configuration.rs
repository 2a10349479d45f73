//! An adapter's settings, which lie in its device's software key.

use ribs_wdk_abi::constants;

use super::{abi::*, broken, miniport::Miniport, read_object};
use crate::{Export, ImageId, Kernel, abi::UNICODE_STRING, pnp::Node, registry::Key};

constants! { u32: NdisParameterInteger, NdisParameterHexInteger, NdisParameterString; }

pub(super) const EXPORTS: &[Export] =
    exports![NdisCloseConfiguration, NdisOpenConfigurationEx, NdisReadConfiguration];

const HANDLE: &str = "NDIS configuration handle";
const VALUE: &str = "NDIS configuration value";

/// An open configuration, and the values that last until it is closed.
pub(super) struct Open {
    key: Key,
    values: Vec<*mut u8>,
}

fn NdisOpenConfigurationEx(
    k: &Kernel,
    object: *const NDIS_CONFIGURATION_OBJECT,
    handle: *mut NDIS_HANDLE,
) -> NDIS_STATUS {
    let wanted = header!(
        NDIS_OBJECT_TYPE_CONFIGURATION_OBJECT,
        NDIS_CONFIGURATION_OBJECT_REVISION_1,
        NDIS_SIZEOF_CONFIGURATION_OBJECT_REVISION_1
    );
    let miniport = Miniport::named(k, read_object(k, object, wanted).NdisHandle);
    if k.allocation_fails() {
        return NDIS_STATUS_RESOURCES;
    }
    let key = Node::of(k, miniport.stack.physical).software_key(k);
    let Some(key) = key else { return NDIS_STATUS_FAILURE };
    let opened = k.allocate(HANDLE, size_of::<NDIS_HANDLE>(), k.caller()).addr();
    k.ndis.configurations.borrow_mut().insert(opened, Open { key, values: Vec::new() });
    k.ndis.holdings.borrow_mut().insert(opened, (HANDLE, miniport.handle()));
    k.write(handle, opened);
    NDIS_STATUS_SUCCESS
}

/// Text is converted if an integer is wanted. A number stays a number whatever is wanted.
fn NdisReadConfiguration(
    k: &Kernel,
    status: *mut NDIS_STATUS,
    parameter: *mut *mut NDIS_CONFIGURATION_PARAMETER,
    handle: NDIS_HANDLE,
    keyword: *const UNICODE_STRING,
    wanted: u32,
) {
    let key = k.ndis.configurations.borrow().get(&handle).map(|open| open.key.clone());
    let Some(key) = key else { broken(k, "the handle is not that of an open configuration") };
    if k.allocation_fails() {
        return k.write(status, NDIS_STATUS_RESOURCES);
    }
    let keep = |size| {
        let block = k.allocate(VALUE, size, ImageId::KERNEL);
        k.ndis.configurations.borrow_mut().entry(handle).and_modify(|open| open.values.push(block));
        block
    };
    let integer = |IntegerData| (NdisParameterInteger, ParameterData { IntegerData });

    let name = k.read_unicode(keyword);
    let value = k.hive().get(&key, &name);
    let (number, text) = value.map_or((None, None), |value| (value.as_dword(), value.as_string()));
    let radix = [(NdisParameterInteger, 10), (NdisParameterHexInteger, 16)];
    let radix = radix.into_iter().find_map(|(kind, radix)| (kind == wanted).then_some(radix));
    let (ParameterType, ParameterData) = match (number, text, radix) {
        (Some(number), _, _) => integer(number),
        (_, Some(text), Some(radix)) => integer(u32::from_str_radix(&text, radix).unwrap_or(0)),
        (_, Some(text), None) => {
            let units = text.encode_utf16().take(usize::from(u16::MAX / 2 - 1)).chain([0]);
            let bytes: Vec<u8> = units.flat_map(u16::to_le_bytes).collect();
            let (Buffer, MaximumLength) = (keep(bytes.len()), bytes.len() as u16);
            k.write_bytes(Buffer, &bytes);
            let StringData =
                UNICODE_STRING { Length: MaximumLength - 2, MaximumLength, Buffer: Buffer.cast() };
            (NdisParameterString, ParameterData { StringData })
        }
        _ => return k.write(status, NDIS_STATUS_FAILURE),
    };
    let block = keep(size_of::<NDIS_CONFIGURATION_PARAMETER>()).cast();
    k.write(block, NDIS_CONFIGURATION_PARAMETER { ParameterType, ParameterData });
    k.write(parameter, block);
    k.write(status, NDIS_STATUS_SUCCESS);
}

fn NdisCloseConfiguration(k: &Kernel, handle: NDIS_HANDLE) {
    k.free(HANDLE, handle as *mut u8);
    k.ndis.holdings.borrow_mut().remove(&handle);
    let open = k.ndis.configurations.borrow_mut().remove(&handle);
    open.into_iter().flat_map(|open| open.values).for_each(|value| k.free(VALUE, value));
}
