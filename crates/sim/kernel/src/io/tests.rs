use std::{cell::Cell, ptr::null_mut, time::Duration};

use super::{
    abi::*, device::*, driver::*, irp::*, power::*, remove_lock::*, synchronous::*, work_item::*, *,
};
use crate::{
    ke::{KeInitializeEvent, KeWaitForSingleObject},
    testing::{assert_stops, run},
};

ribs_wdk_abi::constants! {
    u8: IRP_MJ_READ, IRP_MJ_FLUSH_BUFFERS;
    pub i32: STATUS_UNSUCCESSFUL;
    i32: STATUS_DELETE_PENDING, STATUS_INVALID_DEVICE_REQUEST, STATUS_OBJECT_NAME_COLLISION;
}

pub(crate) type Dispatch = fn(&Kernel, Device, Irp) -> NTSTATUS;

/// A driver whose every request goes to the routine that the device was made with.
pub(crate) fn stand_in(k: &Kernel, service: &str) -> Driver {
    fn dispatch(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
        k.read(device.read(k).DeviceExtension.cast::<Dispatch>())(k, device, irp)
    }
    let driver = Driver::create(k, service, ImageId::HOST);
    driver.update(k, |object| object.MajorFunction.fill(entry_point!(dispatch)));
    driver
}

/// A device of a [`stand_in`], on top of `below`'s stack.
pub(crate) fn device(
    k: &Kernel,
    driver: Driver,
    below: Option<Device>,
    dispatch: Dispatch,
) -> Device {
    let device = Device::create(k, driver, 8, 0);
    k.write(device.read(k).DeviceExtension.cast(), dispatch);
    device.update(k, |object| object.Flags = DO_POWER_PAGABLE);
    if let Some(below) = below {
        assert_ne!(IoAttachDeviceToDeviceStack(k, device, below), Device::NULL);
    }
    device
}

/// Builds a stack from the bottom up, and gives its top.
fn stack(k: &Kernel, routines: &[Dispatch]) -> Device {
    let add = |below, (level, &routine)| {
        Some(device(k, stand_in(k, &format!("level{level}")), below, routine))
    };
    routines.iter().enumerate().fold(None, add).unwrap()
}

fn succeed(k: &Kernel, _: Device, irp: Irp) -> NTSTATUS {
    irp.complete(k, STATUS_SUCCESS)
}

fn succeed_later(k: &Kernel, _: Device, irp: Irp) -> NTSTATUS {
    irp.mark_pending(k);
    k.set_timer("completion", Duration::from_millis(1), move |k| {
        _ = irp.complete(k, STATUS_SUCCESS)
    });
    STATUS_PENDING
}

fn keep(k: &Kernel, _: Device, irp: Irp) -> NTSTATUS {
    irp.mark_pending(k);
    STATUS_PENDING
}

pub(crate) fn skip(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    irp.pass_down(k, device.lower(k).unwrap())
}

fn fail_and_skip(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    irp.update(k, |irp| irp.IoStatus.Status = STATUS_UNSUCCESSFUL);
    skip(k, device, irp)
}

fn forward(k: &Kernel, device: Device, irp: Irp, routine: usize) -> NTSTATUS {
    irp.copy_to_next(k, routine, 0);
    IofCallDriver(k, device.lower(k).unwrap(), irp)
}

fn send(k: &Kernel, routines: &[Dispatch], minor: u8) -> IO_STATUS_BLOCK {
    Request::pnp(minor, ()).send(k, stack(k, routines))
}

/// An IRP of the test's own, with nothing but a request in it.
fn allocated(k: &Kernel, locations: i8, major: u8, minor: u8) -> Irp {
    let irp = IoAllocateIrp(k, locations, 0);
    irp.set_next(k, major, minor, [0; 4]);
    irp
}

#[track_caller]
pub(crate) fn assert_violates<T: 'static>(code: u32, body: impl FnOnce(&Kernel) -> T + 'static) {
    assert_stops(DRIVER_VERIFIER_IOMANAGER_VIOLATION, &format!("(I/O error {code:#x})"), body);
}

#[track_caller]
fn assert_stack_violates<const N: usize>(code: u32, routines: [Dispatch; N]) {
    assert_violates(code, move |k| send(k, &routines, IRP_MN_START_DEVICE));
}

#[test]
fn completion_runs_bottom_up_and_carries_the_pending_mark() {
    fn count(k: &Kernel, device: Device, irp: Irp, _: usize) -> NTSTATUS {
        assert_eq!((irp.read(k).PendingReturned, k.irql()), (1, DISPATCH_LEVEL));
        irp.mark_pending(k);
        let level = device.read(k).StackSize as usize;
        irp.update(k, |irp| irp.IoStatus.Information = irp.IoStatus.Information * 10 + level);
        STATUS_SUCCESS
    }
    let counted: Dispatch = |k, device, irp| forward(k, device, irp, entry_point!(count));
    let copied: Dispatch = |k, device, irp| {
        irp.set_next(k, IRP_MJ_PNP, IRP_MN_START_DEVICE, [0; 4]);
        IofCallDriver(k, device.lower(k).unwrap(), irp)
    };
    let routines = [succeed_later, copied, counted, skip, counted];
    let result = run(move |k| send(k, &routines, IRP_MN_START_DEVICE));
    assert_eq!(result, IO_STATUS_BLOCK { Status: STATUS_SUCCESS, Information: 35 });
}

#[test]
fn a_forwarded_irp_comes_back_to_its_forwarder() {
    let overrule: Dispatch = |k, device, irp| {
        assert_eq!(IoForwardIrpSynchronously(k, device.lower(k).unwrap(), irp), 1);
        assert_eq!(irp.read(k).IoStatus.Status, STATUS_SUCCESS);
        irp.complete(k, STATUS_UNSUCCESSFUL)
    };
    for bottom in [succeed, succeed_later] {
        let result = run(move |k| send(k, &[bottom, overrule], IRP_MN_START_DEVICE));
        assert_eq!(result.Status, STATUS_UNSUCCESSFUL);
    }
}

#[test]
fn a_dispatch_routine_must_return_what_happened() {
    fn forget_mark(_: &Kernel, _: Device, _: Irp, _: usize) -> NTSTATUS {
        STATUS_SUCCESS
    }
    assert_stack_violates(0x226, [|_, _, _| STATUS_SUCCESS]);
    assert_stack_violates(0x224, [|k, device, irp| succeed(k, device, irp) - 1]);
    assert_stack_violates(0x23d, [|k, device, irp| succeed(k, device, irp) + STATUS_PENDING]);
    assert_stack_violates(
        0x23d,
        [succeed_later, |k, device, irp| forward(k, device, irp, entry_point!(forget_mark))],
    );
    assert_stack_violates(
        0x23e,
        [|k, device, irp| {
            irp.mark_pending(k);
            succeed(k, device, irp)
        }],
    );
}

#[test]
fn an_irp_is_completed_once() {
    fn complete_again(k: &Kernel, device: Device, irp: Irp, _: usize) -> NTSTATUS {
        succeed(k, device, irp)
    }
    assert_stops(MULTIPLE_IRP_COMPLETE_REQUESTS, "already", |k| {
        let twice: Dispatch = |k, device, irp| {
            succeed(k, device, irp);
            IofCompleteRequest(k, irp, 0);
            STATUS_SUCCESS
        };
        send(k, &[twice], IRP_MN_START_DEVICE)
    });
    assert_stops(MULTIPLE_IRP_COMPLETE_REQUESTS, "a completion routine completed", |k| {
        let upper: Dispatch =
            |k, device, irp| forward(k, device, irp, entry_point!(complete_again));
        send(k, &[succeed, upper], IRP_MN_START_DEVICE)
    });
    assert_stops(MULTIPLE_IRP_COMPLETE_REQUESTS, "past its owner", |k| {
        IofCallDriver(k, stack(k, &[succeed]), allocated(k, 1, IRP_MJ_READ, 0))
    });
}

#[test]
fn completion_is_checked() {
    assert_stack_violates(0x06, [|k, _, irp| irp.complete(k, STATUS_PENDING)]);
    assert_stack_violates(
        0x07,
        [|k, device, irp| {
            irp.update(k, |irp| irp.CancelRoutine = 1);
            succeed(k, device, irp)
        }],
    );
    assert_stack_violates(
        0x212,
        [|k, device, irp| {
            irp.update(k, |irp| irp.CurrentLocation += 1);
            succeed(k, device, irp)
        }],
    );
    assert_stack_violates(0x22e, [succeed, succeed]);
    assert_stack_violates(0x22f, [succeed, |k, _, irp| irp.complete(k, STATUS_NOT_SUPPORTED)]);
    assert_violates(0x247, |k| {
        send(k, &[|k, _, irp| irp.complete(k, STATUS_UNSUCCESSFUL)], IRP_MN_REMOVE_DEVICE)
    });
    assert_stops(DRIVER_PNP_WATCHDOG, "level0 has kept", |k| {
        send(k, &[keep, skip], IRP_MN_START_DEVICE)
    });
}

#[test]
fn passing_down_is_checked() {
    assert_stack_violates(
        0x203,
        [succeed, |k, device, irp| {
            irp.update(k, |irp| irp.CancelRoutine = 1);
            skip(k, device, irp)
        }],
    );
    assert_stack_violates(
        0x206,
        [succeed, |k, device, irp| {
            irp.mark_pending(k);
            skip(k, device, irp)
        }],
    );
    assert_stack_violates(
        0x211,
        [succeed, skip, |k, device, irp| irp.pass_down(k, device.base(k))],
    );
    assert_stack_violates(
        0x212,
        [succeed, |k, device, irp| {
            irp.update(k, |irp| irp.CurrentLocation += 1);
            IofCallDriver(k, device.base(k), irp)
        }],
    );
    assert_stack_violates(0x215, [succeed, fail_and_skip]);
    assert_stack_violates(
        0x23a,
        [succeed, |k, device, irp| k.at_irql(DISPATCH_LEVEL, || skip(k, device, irp))],
    );
    assert_stops(NO_MORE_IRP_STACK_LOCATIONS, "no stack location", |k| {
        send(k, &[IofCallDriver], IRP_MN_START_DEVICE)
    });
}

#[test]
fn a_drivers_own_irps_are_checked() {
    let sent = |major, minor| {
        move |k: &Kernel| {
            let irp = allocated(k, 1, major, minor);
            IofCallDriver(k, stack(k, &[keep]), irp);
            IoFreeIrp(k, irp);
        }
    };
    assert_violates(0x20a, sent(IRP_MJ_READ, 0));
    assert_violates(0x20e, sent(IRP_MJ_PNP, IRP_MN_QUERY_INTERFACE));
    assert_violates(0x237, sent(IRP_MJ_PNP, IRP_MN_START_DEVICE));
    assert_violates(0x237, sent(IRP_MJ_POWER, IRP_MN_SET_POWER));
    assert_violates(0x212, sent(0x40, 0));
    assert_stops(NO_MORE_IRP_STACK_LOCATIONS, "cannot have 0", |k| IoAllocateIrp(k, 0, 0));
    assert_stack_violates(0x200, [succeed, |k, device, irp| forward(k, device, irp, 0)]);
    assert_violates(0x01, |k| IoFreeIrp(k, Irp(8)));
    assert_violates(0x03, |k| IofCallDriver(k, stack(k, &[keep]), Irp(8)));
    assert_violates(0x04, |k| IofCallDriver(k, Device(8), IoAllocateIrp(k, 1, 0)));
    assert_stack_violates(
        0x02,
        [|k, _, irp| {
            IoFreeIrp(k, irp);
            STATUS_SUCCESS
        }],
    );
    assert_stops(DRIVER_VERIFIER_DETECTED_VIOLATION, "leaked 1 × IRP", |k| {
        IoAllocateIrp(k, 1, 0);
        k.unload_image(ImageId::HOST);
    });
}

#[test]
fn an_unload_with_a_completion_routine_outstanding_stops() {
    assert_stops(DRIVER_VERIFIER_DETECTED_VIOLATION, "a completion routine in an IRP", |k| {
        let upper: Dispatch = |k, device, irp| {
            forward(k, device, irp, entry_point!(succeed));
            k.unload_image(ImageId::HOST);
            STATUS_PENDING
        };
        send(k, &[keep, upper], IRP_MN_START_DEVICE)
    });
}

/// Sends the IRP that `build` makes from an event and a status block, and waits as a driver would.
fn built(
    k: &Kernel,
    device: Device,
    build: impl FnOnce(*mut KEVENT, *mut IO_STATUS_BLOCK) -> Irp,
) -> IO_STATUS_BLOCK {
    let event = k.allocate("event", size_of::<KEVENT>(), ImageId::KERNEL).cast();
    KeInitializeEvent(k, event, 0, 0);
    let mut result = IO_STATUS_BLOCK { Status: -1, Information: 0 };
    IofCallDriver(k, device, build(event, &raw mut result));
    KeWaitForSingleObject(k, event.cast(), 0, 0, 0, null_mut());
    result
}

/// Reverses a buffered request's input, and claims as many bytes as its first one says.
fn reverse(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    let buffer = irp.read(k).SystemBuffer;
    let mut data =
        k.read_bytes(buffer, irp.parameters::<DeviceIoControl>(k).InputBufferLength as usize);
    irp.update(k, |irp| irp.IoStatus.Information = data[0].into());
    data.reverse();
    k.write_bytes(buffer, &data);
    succeed_later(k, device, irp)
}

fn control(k: &Kernel, mut input: [u8; 3]) -> [u8; 4] {
    let (device, mut output) = (stack(k, &[reverse]), [9; 4]);
    let (from, to) = (input.as_mut_ptr(), output.as_mut_ptr());
    built(k, device, |event, result| {
        IoBuildDeviceIoControlRequest(k, 0x22_2000, device, from, 3, to, 4, 0, event, result)
    });
    output
}

#[test]
fn a_buffered_control_request_copies_back_only_what_was_written() {
    assert_eq!(run(|k| control(k, [2, 5, 6])), [6, 5, 9, 9]);
    assert_violates(0x312, |k| control(k, [5, 0, 0]));
}

#[test]
fn a_read_of_a_direct_device_gets_an_mdl() {
    let check: Dispatch = |k, device, irp| {
        let Read { Length, ByteOffset } = irp.parameters(k);
        assert_eq!((Length, ByteOffset, k.read(irp.read(k).MdlAddress).ByteCount), (100, 7, 100));
        succeed(k, device, irp)
    };
    let result = run(move |k| {
        let (device, buffer) = (stack(k, &[check]), k.allocate("buffer", 100, ImageId::KERNEL));
        device.update(k, |object| object.Flags |= DO_DIRECT_IO);
        let major = IRP_MJ_READ.into();
        let result = built(k, device, |event, result| {
            IoBuildSynchronousFsdRequest(k, major, device, buffer, 100, &mut 7, event, result)
        });
        IoDeleteDevice(k, device);
        k.unload_image(ImageId::HOST);
        result
    });
    assert_eq!(result.Status, STATUS_SUCCESS);
}

#[test]
fn an_unhandled_function_is_refused() {
    let result = run(|k| {
        let device = Device::create(k, Driver::create(k, "idle", ImageId::HOST), 0, 0);
        let major = IRP_MJ_FLUSH_BUFFERS.into();
        built(k, device, |event, result| {
            IoBuildSynchronousFsdRequest(k, major, device, null_mut(), 0, null_mut(), event, result)
        })
    });
    assert_eq!(result.Status, STATUS_INVALID_DEVICE_REQUEST);
}

#[test]
fn a_deleted_device_lasts_until_the_one_above_detaches() {
    run(|k| {
        let top = stack(k, &[succeed, skip]);
        let (bottom, driver) = (top.base(k), top.base(k).driver(k));
        assert_eq!((bottom.read(k).AttachedDevice, driver.read(k).DeviceObject), (top, bottom));
        IoDeleteDevice(k, bottom);
        assert_eq!((bottom.exists(k), driver.read(k).DeviceObject), (true, Device::NULL));
        IoDetachDevice(k, bottom);
        assert!(!bottom.exists(k));
    });
}

#[test]
fn device_objects_are_checked() {
    assert_violates(0x201, |k| IoDeleteDevice(k, stack(k, &[succeed, skip])));
    assert_violates(0x202, |k| IoDetachDevice(k, stack(k, &[succeed])));
    assert_violates(0x240, |k| [stack(k, &[succeed]); 2].map(|device| IoDeleteDevice(k, device)));
    assert_violates(0x200, |k| stack(k, &[succeed]).dereference(k));
    assert_violates(0x200, |k| {
        IoAttachDeviceToDeviceStack(k, stack(k, &[succeed, skip]), stack(k, &[succeed]))
    });
}

#[test]
fn names_and_extension_identifiers_are_unique() {
    run(|k| {
        let (driver, mut text) = (stand_in(k, "named"), [b'D'.into()]);
        let name = UNICODE_STRING { Length: 2, MaximumLength: 2, Buffer: text.as_mut_ptr() };
        let create = || IoCreateDevice(k, driver, 0, &name, 0, 0, 0, &mut Device::default());
        assert_eq!([create(), create()], [STATUS_SUCCESS, STATUS_OBJECT_NAME_COLLISION]);

        let mut extension = null_mut();
        assert_eq!(
            IoAllocateDriverObjectExtension(k, driver, 1, 8, &mut extension),
            STATUS_SUCCESS
        );
        assert_eq!(
            [1, 2].map(|id| IoGetDriverObjectExtension(k, driver, id)),
            [extension, null_mut()]
        );
        assert_eq!(
            IoAllocateDriverObjectExtension(k, driver, 1, 8, &mut extension),
            STATUS_OBJECT_NAME_COLLISION
        );
    });
}

fn remove_lock(k: &Kernel) -> *mut RemoveLock {
    let lock = k.allocate("lock", size_of::<RemoveLock>(), ImageId::KERNEL).cast();
    IoInitializeRemoveLockEx(k, lock, 0, 0, 0, 32);
    lock
}

#[test]
fn removal_waits_for_the_other_holders() {
    run(|k| {
        let lock = remove_lock(k);
        let acquire = move |k: &Kernel, tag| IoAcquireRemoveLockEx(k, lock, tag, 0, 0, 32);
        assert_eq!([acquire(k, 1), acquire(k, 1)], [STATUS_SUCCESS; 2]);
        k.set_timer("holder", Duration::from_secs(1), move |k| {
            IoReleaseRemoveLockEx(k, lock, 1, 32)
        });
        IoReleaseRemoveLockAndWaitEx(k, lock, 1, 32);
        assert_eq!((k.now().as_secs(), acquire(k, 2)), (1, STATUS_DELETE_PENDING));
    });
}

#[test]
fn remove_locks_are_checked() {
    let code = DRIVER_VERIFIER_DETECTED_VIOLATION;
    assert_stops(code, "a second time", |k| {
        IoInitializeRemoveLockEx(k, remove_lock(k), 0, 0, 0, 32)
    });
    assert_stops(code, "has moved", |k| {
        IoAcquireRemoveLockEx(k, &mut k.read(remove_lock(k)), 0, 0, 0, 32)
    });
    assert_stops(code, "under that tag", |k| {
        let lock = remove_lock(k);
        IoAcquireRemoveLockEx(k, lock, 1, 0, 0, 32);
        IoReleaseRemoveLockEx(k, lock, 2, 32);
    });
}

#[test]
fn a_work_item_keeps_its_device_and_is_queued_once() {
    fn work(k: &Kernel, device: Device, item: *mut WorkItem) {
        k.sleep(Duration::from_secs(1));
        assert!(device.is_deleted(k));
        IoFreeWorkItem(k, item);
    }
    fn queued(k: &Kernel) -> (Device, *mut WorkItem) {
        let device = stack(k, &[succeed]);
        let item = IoAllocateWorkItem(k, device);
        IoQueueWorkItem(k, item, entry_point!(work), 0, item as usize);
        (device, item)
    }
    run(|k| {
        let (device, _) = queued(k);
        IoDeleteDevice(k, device);
        assert!(k.wait_until("the work", Some(Duration::from_secs(2)), || !device.exists(k)));
        k.unload_image(ImageId::HOST);
    });
    assert_stops(WORKER_INVALID, "still queued", |k| IoFreeWorkItem(k, queued(k).1));
    assert_stops(WORKER_INVALID, "still queued", |k| IoQueueWorkItem(k, queued(k).1, 1, 0, 0));
}

/// Requests `states` all at once, and gives the time at which the last callback has run.
pub(crate) fn request_power(k: &Kernel, device: Device, states: &[u32]) -> Duration {
    fn done(
        k: &Kernel,
        device: Device,
        minor: u8,
        state: u32,
        left: *mut usize,
        result: *mut IO_STATUS_BLOCK,
    ) {
        assert_eq!((minor, k.read(result).Status), (IRP_MN_SET_POWER, STATUS_SUCCESS));
        device.record(k).power.set(state);
        k.update(left, |left| *left -= 1);
    }
    let left = Cell::new(states.len());
    for &state in states {
        let context = left.as_ptr() as usize;
        let status = PoRequestPowerIrp(
            k,
            device,
            IRP_MN_SET_POWER,
            state,
            entry_point!(done),
            context,
            null_mut(),
        );
        assert_eq!(status, STATUS_PENDING);
    }
    k.wait_until("the callbacks", None, || left.get() == 0);
    k.now()
}

#[test]
fn power_requests_enter_a_stack_one_at_a_time() {
    run(|k| {
        let pdo = stack(k, &[succeed_later, skip]).base(k);
        assert_eq!(
            request_power(k, pdo, &[PowerDeviceD0, PowerDeviceD0, PowerDeviceD3]).as_millis(),
            3
        );
        assert_eq!(PoSetPowerState(k, pdo, DevicePowerState, PowerDeviceD0), PowerDeviceD3);
    });
}

#[test]
fn power_requests_are_checked() {
    let request = |routines: [Dispatch; 2]| {
        move |k: &Kernel| request_power(k, stack(k, &routines), &[PowerDeviceD0])
    };
    assert_violates(0x231, request([succeed, succeed]));
    assert_violates(0x232, request([succeed, |k, _, irp| irp.complete(k, STATUS_NOT_SUPPORTED)]));
    assert_violates(0x219, request([succeed, fail_and_skip]));
    assert_violates(
        0x23a,
        request([succeed, |k, device, irp| k.at_irql(DISPATCH_LEVEL, || skip(k, device, irp))]),
    );
    assert_stops(DRIVER_POWER_STATE_FAILURE, "level1 has kept", request([succeed, keep]));
}
