//! The object manager: reference counts and handles.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use crate::{Export, ImageId, Kernel, abi::*, loader::Origin};

pub(crate) const EXPORTS: &[&[Export]] = &[exports![
    ObOpenObjectByPointer,
    ObReferenceObjectByHandle,
    ObfDereferenceObject,
    ObfDereferenceObjectWithTag,
    ObfReferenceObject,
    ObfReferenceObjectWithTag,
    ZwClose,
]];

ribs_wdk_abi::constants! { u32: OBJ_KERNEL_HANDLE; }

/// The bits that mark a kernel handle.
const KERNEL_HANDLE: HANDLE = 0xffff_ffff_8000_0000;

/// How many of an object's references a stop shows.
const CITED: usize = 4;

struct Object {
    kind: &'static str,
    references: usize,
    /// The references that drivers have taken, oldest first. Some may have been handed on.
    holders: Vec<(ImageId, Origin)>,
    on_delete: Box<dyn FnOnce(&Kernel)>,
}

#[derive(Default)]
pub(crate) struct State {
    objects: RefCell<BTreeMap<usize, Object>>,
    /// Each handle's object, the driver that opened it, and where.
    handles: RefCell<BTreeMap<HANDLE, (*mut u8, ImageId, Origin)>>,
    handles_opened: Cell<usize>,
}

impl Kernel {
    /// Makes a zeroed object with one reference. When the last is dropped, `on_delete` runs, at the
    /// IRQL of whoever dropped it, and then the memory is freed.
    pub(crate) fn create_object(
        &self,
        kind: &'static str,
        size: usize,
        owner: ImageId,
        on_delete: impl FnOnce(&Kernel) + 'static,
    ) -> *mut u8 {
        let body = self.allocate(kind, size, owner);
        let object =
            Object { kind, references: 1, holders: Vec::new(), on_delete: Box::new(on_delete) };
        self.ob.objects.borrow_mut().insert(body.addr(), object);
        body
    }

    /// `None` if there is no live object at that address.
    pub(crate) fn object_kind<T>(&self, object: *mut T) -> Option<&'static str> {
        self.ob.objects.borrow().get(&object.addr()).map(|object| object.kind)
    }

    pub(crate) fn reference_count<T>(&self, object: *mut T) -> usize {
        self.ob.objects.borrow().get(&object.addr()).map_or(0, |object| object.references)
    }

    pub(crate) fn reference<T>(&self, object: *mut T) {
        self.add_references(object.addr(), 1);
    }

    /// Takes a reference that the calling driver must give back.
    pub(crate) fn lend_reference<T>(&self, object: *mut T) {
        self.reference(object);
        let mut objects = self.ob.objects.borrow_mut();
        let object = objects.get_mut(&object.addr()).expect("it was just counted");
        object.holders.push((self.caller(), self.origin()));
    }

    /// Has the coming stop say where drivers have taken references to `object`.
    pub(crate) fn cite_references<T>(&self, object: *mut T) {
        let objects = self.ob.objects.borrow();
        let holders = objects.get(&object.addr()).into_iter().flat_map(|object| &object.holders);
        holders.rev().take(CITED).for_each(|(_, origin)| self.cite("referenced at", origin));
    }

    pub(crate) fn dereference<T>(&self, object: *mut T) {
        if self.add_references(object.addr(), -1) == 0 {
            let deleted = self.ob.objects.borrow_mut().remove(&object.addr());
            let Object { kind, on_delete, .. } = deleted.expect("it was just counted");
            on_delete(self);
            self.free(kind, object);
        }
    }

    fn add_references(&self, address: usize, change: isize) -> usize {
        let references = self.ob.objects.borrow_mut().get_mut(&address).map(|object| {
            object.references = object.references.strict_add_signed(change);
            object.holders.truncate(object.references);
            object.references
        });
        references.unwrap_or_else(|| {
            let rule = "the reference count of a deleted object, or of no object, was changed";
            self.bug_check(REFERENCE_BY_POINTER, rule)
        })
    }

    /// Opens a handle for the calling driver. It holds a reference of its own.
    pub(crate) fn open_handle<T>(&self, object: *mut T) -> HANDLE {
        self.reference(object);
        self.ob.handles_opened.update(|count| count + 1);
        let handle = KERNEL_HANDLE + 4 * self.ob.handles_opened.get();
        self.ob.handles.borrow_mut().insert(handle, (object.cast(), self.caller(), self.origin()));
        handle
    }

    /// Stops the machine if the handle is not open.
    pub(crate) fn handle_object(&self, handle: HANDLE) -> *mut u8 {
        let object = self.ob.handles.borrow().get(&handle).map(|&(object, ..)| object);
        object.unwrap_or_else(|| {
            self.bug_check(
                INVALID_KERNEL_HANDLE,
                format_args!("the handle {handle:#x} is not open"),
            )
        })
    }
}

pub(crate) fn leaks(k: &Kernel, image: ImageId) -> Vec<String> {
    let mut leaks = Vec::new();
    let objects = k.ob.objects.borrow();
    for (object, _, origin) in k.ob.handles.borrow().values().filter(|handle| handle.1 == image) {
        k.cite("opened at", origin);
        leaks.extend(k.object_kind(*object).map(|kind| format!("a handle to a {kind}")));
    }
    for (&address, Object { kind, holders, .. }) in &*objects {
        if holders.iter().any(|&(holder, _)| holder == image) {
            k.cite_references(address as *mut u8);
            leaks.push(format!("a reference to a {kind}"));
        }
    }
    leaks
}

pub(crate) fn ObfReferenceObject(k: &Kernel, object: *mut u8) -> usize {
    k.lend_reference(object);
    k.reference_count(object)
}

pub(crate) fn ObfReferenceObjectWithTag(k: &Kernel, object: *mut u8, _tag: u32) -> usize {
    ObfReferenceObject(k, object)
}

pub(crate) fn ObfDereferenceObject(k: &Kernel, object: *mut u8) -> usize {
    if let Some(Object { holders, .. }) = k.ob.objects.borrow_mut().get_mut(&object.addr()) {
        // A driver that took none was handed one.
        let own = holders.iter().rposition(|&(holder, _)| holder == k.caller());
        own.or(holders.len().checked_sub(1)).map(|index| holders.remove(index));
    }
    k.dereference(object);
    k.reference_count(object)
}

pub(crate) fn ObfDereferenceObjectWithTag(k: &Kernel, object: *mut u8, _tag: u32) -> usize {
    ObfDereferenceObject(k, object)
}

pub(crate) fn ObReferenceObjectByHandle(
    k: &Kernel,
    handle: HANDLE,
    _access: u32,
    object_type: *const &'static str,
    _mode: u8,
    result: *mut *mut u8,
    _information: usize,
) -> NTSTATUS {
    let object = k.handle_object(handle);
    if !object_type.is_null() && Some(k.read(object_type)) != k.object_kind(object) {
        return STATUS_OBJECT_TYPE_MISMATCH;
    }
    k.lend_reference(object);
    k.write(result, object);
    STATUS_SUCCESS
}

fn ObOpenObjectByPointer(
    k: &Kernel,
    object: *mut u8,
    attributes: u32,
    _access_state: usize,
    _access: u32,
    _object_type: usize,
    mode: u8,
    handle: *mut HANDLE,
) -> NTSTATUS {
    if attributes & OBJ_KERNEL_HANDLE == 0 || mode != KernelMode {
        k.violation("ObOpenObjectByPointer: only a kernel handle for kernel mode is simulated");
    }
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    k.write(handle, k.open_handle(object));
    STATUS_SUCCESS
}

pub(crate) fn ZwClose(k: &Kernel, handle: HANDLE) -> NTSTATUS {
    let object = k.handle_object(handle);
    k.ob.handles.borrow_mut().remove(&handle);
    k.dereference(object);
    STATUS_SUCCESS
}
