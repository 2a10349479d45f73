//! A named device that is in no PnP stack, and the way from its IRPs to a [`Server`].

use core::{
    fmt::{self, Write},
    marker::PhantomData,
    ptr::{self, NonNull},
};

use triomphe::Arc;
use wdk_sys::ntddk::{IoCreateDevice, IoCreateSymbolicLink, IoDeleteDevice, IoDeleteSymbolicLink};

use super::{
    ACCESS_DENIED, Open, Request, Server, UserMode,
    file::{self, File},
    security,
};
use crate::{
    DeviceObject, NtStatus, Passive, Result, SpinLock, device::Route, irp, irql::if_passive, nt,
    pnp::Stack, sync::CriticalRegion,
};

ribs_wdk_abi::constants! {
    u8: IRP_MJ_CREATE, IRP_MJ_CLEANUP, IRP_MJ_CLOSE, IRP_MJ_DEVICE_CONTROL;
    u32: FILE_DEVICE_UNKNOWN, METHOD_BUFFERED;
    i32: STATUS_NAME_TOO_LONG, STATUS_OBJECT_NAME_COLLISION, STATUS_OBJECT_NAME_NOT_FOUND;
}

/// How many devices can have one prefix.
const NUMBERS: u32 = 64;
/// The most UTF-16 units in a name, with its directory.
const MAX_NAME: usize = 64;
const METHOD_MASK: u32 = 3;

const NAME_TAKEN: NtStatus = NtStatus(STATUS_OBJECT_NAME_COLLISION);
const INVALID_REQUEST: NtStatus = NtStatus(nt::STATUS_INVALID_DEVICE_REQUEST);

#[repr(C)]
struct FILE_OBJECT {
    _head: [usize; 3],
    context: *const File,
    _middle: [usize; 4],
    related: *mut Self,
    _flags: [usize; 2],
    name: nt::UNICODE_STRING,
}
ribs_wdk_abi::assert_layout!(FILE_OBJECT {
    context as "FsContext",
    related as "RelatedFileObject",
    name as "FileName",
    ..
});

/// It lasts as long as the device object, which each open file holds.
#[repr(C)]
struct Extension<S> {
    route: Route,
    server: SpinLock<Option<Arc<S>>>,
}

/// A device that programs open as `\\.\{prefix}{number}`. The system and administrators have every
/// right to it, and authenticated users may read and write.
///
/// Dropping it, at `PASSIVE_LEVEL`, deletes it and waits for nothing. Files that are still open go
/// on reaching their [`Open`], and keep the driver loaded.
pub struct ControlDevice<S: Server> {
    object: DeviceObject,
    number: u32,
    link: Option<Name>,
    server: PhantomData<Arc<S>>,
}

impl<S: Server> ControlDevice<S> {
    /// Makes a device of the driver of `stack`, with the lowest free number below 64.
    pub fn create(passive: &Passive, stack: &Stack, prefix: &str, server: Arc<S>) -> Result<Self> {
        file::watch_exits(passive)?;
        let mut attempts = (0..NUMBERS).map(|number| Self::named(passive, stack, prefix, number));
        let is_free = |attempt: &Result<Self>| !matches!(attempt, Err(NAME_TAKEN));
        let device = attempts.find(is_free).unwrap_or(Err(NAME_TAKEN))?;
        device.extension().server.with(|slot| *slot = Some(server));
        // SAFETY: the object is ours, and nothing can open it until now.
        unsafe {
            (*device.object.as_ptr::<nt::DEVICE_OBJECT>()).Flags &= !nt::DO_DEVICE_INITIALIZING;
        }
        Ok(device)
    }

    fn named(passive: &Passive, stack: &Stack, prefix: &str, number: u32) -> Result<Self> {
        let mut name = Name::new(format_args!(r"\Device\{prefix}{number}"))?;
        let mut link = Name::new(format_args!(r"\DosDevices\Global\{prefix}{number}"))?;
        let mut object = ptr::null_mut();
        // SAFETY: the token proves the IRQL, and the extension is as large as we asked for.
        unsafe {
            nt::check(IoCreateDevice(
                stack.driver().cast(),
                size_of::<Extension<S>>() as u32,
                &mut name.counted(),
                FILE_DEVICE_UNKNOWN,
                nt::FILE_DEVICE_SECURE_OPEN,
                0,
                &mut object,
            ))?;
            let extension = (*object.cast::<nt::DEVICE_OBJECT>()).DeviceExtension;
            let (route, server) = (Some(dispatch::<S> as _), SpinLock::new(None));
            extension.cast::<Extension<S>>().write(Extension { route, server });
            let object = DeviceObject::from_raw(object);
            let mut device = Self { object, number, link: None, server: PhantomData };
            security::protect(passive, object)?;
            nt::check(IoCreateSymbolicLink(&mut link.counted(), &mut name.counted()))?;
            device.link = Some(link);
            Ok(device)
        }
    }

    /// The number in its name.
    pub fn number(&self) -> u32 {
        self.number
    }

    fn extension(&self) -> &Extension<S> {
        // SAFETY: `named` made the object.
        unsafe { &*(*self.object.as_ptr::<nt::DEVICE_OBJECT>()).DeviceExtension.cast() }
    }
}

impl<S: Server> Drop for ControlDevice<S> {
    fn drop(&mut self) {
        let _server = self.extension().server.with(Option::take);
        // SAFETY: the link and the object are ours.
        unsafe {
            if let Some(link) = &mut self.link {
                let _ = IoDeleteSymbolicLink(&mut link.counted());
            }
            IoDeleteDevice(self.object.as_ptr());
        }
    }
}

struct Name {
    units: [u16; MAX_NAME],
    length: usize,
}

impl Name {
    fn new(text: fmt::Arguments) -> Result<Self> {
        let mut name = Self { units: [0; MAX_NAME], length: 0 };
        name.write_fmt(text).map_err(|_| NtStatus(STATUS_NAME_TOO_LONG))?;
        Ok(name)
    }

    fn counted(&mut self) -> nt::UNICODE_STRING {
        let bytes = 2 * self.length as u16;
        nt::UNICODE_STRING { Length: bytes, MaximumLength: bytes, Buffer: self.units.as_mut_ptr() }
    }
}

impl Write for Name {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for unit in text.encode_utf16() {
            *self.units.get_mut(self.length).ok_or(fmt::Error)? = unit;
            self.length += 1;
        }
        Ok(())
    }
}

unsafe extern "C" fn dispatch<S: Server>(device: *mut nt::DEVICE_OBJECT, irp: *mut nt::IRP) -> i32 {
    // SAFETY: the I/O manager passes a device that `named` made, and an IRP that is now ours.
    unsafe {
        let (extension, irp) = (&*(*device).DeviceExtension.cast(), NonNull::new_unchecked(irp));
        (*irp.as_ptr()).IoStatus.Information = 0;
        // Only another driver can send a request from a higher level.
        if_passive(|passive| serve::<S>(passive, extension, irp))
            .unwrap_or_else(|| irp::complete(irp, INVALID_REQUEST.0).0)
    }
}

/// # Safety
/// The IRP is ours, and was sent to the extension's device.
unsafe fn serve<S: Server>(
    passive: &Passive,
    extension: &Extension<S>,
    irp: NonNull<nt::IRP>,
) -> i32 {
    let _region = CriticalRegion::enter(passive);
    // SAFETY: a file's context is null until it is opened, and then holds a `File` of this server's
    // until it is closed, which follows every other request and its dispatch.
    unsafe {
        let location = *(*irp.as_ptr()).CurrentStackLocation;
        let object = location.FileObject.cast::<FILE_OBJECT>();
        let is_from_user = (*irp.as_ptr()).RequestorMode == UserMode;
        let file = if object.is_null() { None } else { (*object).context.as_ref() };
        let result = match (location.MajorFunction, file) {
            (IRP_MJ_CREATE, None) if is_from_user && !object.is_null() => {
                create(passive, extension, object)
            }
            (IRP_MJ_CREATE, _) => Err(ACCESS_DENIED),
            (IRP_MJ_DEVICE_CONTROL, Some(file)) => {
                let method = location.Parameters.DeviceIoControl.IoControlCode & METHOD_MASK;
                if !is_from_user || !file.owner.is_current() {
                    Err(ACCESS_DENIED)
                } else if method != METHOD_BUFFERED {
                    Err(INVALID_REQUEST)
                } else {
                    return S::Open::control(&file.borrow(), passive, Request::new(irp)).status();
                }
            }
            (IRP_MJ_CLEANUP, Some(file)) => {
                file.end(passive);
                Ok(())
            }
            (IRP_MJ_CLOSE, Some(_)) => {
                // There is no cleanup if a filter above has failed the open afterwards.
                Arc::from_raw((*object).context).end(passive);
                Ok(())
            }
            _ => Err(INVALID_REQUEST),
        };
        irp::complete(irp, nt::code(result)).0
    }
}

/// # Safety
/// `object` is the file of a create request that is ours.
#[inline(never)]
unsafe fn create<S: Server>(
    passive: &Passive,
    extension: &Extension<S>,
    object: *mut FILE_OBJECT,
) -> Result {
    // SAFETY: as the caller promises.
    unsafe {
        if (*object).name.Length != 0 || !(*object).related.is_null() {
            return Err(NtStatus(STATUS_OBJECT_NAME_NOT_FOUND));
        }
        let server = extension.server.with(|server| server.clone());
        let server = server.ok_or(NtStatus(nt::STATUS_NO_SUCH_DEVICE))?;
        (*object).context = Arc::into_raw(File::open(passive, &server)?);
    }
    Ok(())
}
