use std::ptr;

use super::*;
use crate::{ImageId, abi::*, hal::interrupt::*, testing::*};

/// A driver, which records the message, or none for the line, and the IRQL of each interrupt.
struct Driver {
    card: Card,
    clears_line: bool,
    seen: RefCell<Vec<(Option<u32>, u8)>>,
}

extern "win64" fn on_message(_: *mut u8, driver: usize, message: u32) -> BOOLEAN {
    // SAFETY: the tests keep the driver until it is disconnected, or the machine has stopped.
    let driver = unsafe { &*(driver as *const Driver) };
    driver.seen.borrow_mut().push((Some(message), Kernel::with(Kernel::irql)));
    1
}

extern "win64" fn on_line(_: *mut u8, driver: usize, _: u32) -> BOOLEAN {
    // SAFETY: as in `on_message`.
    let driver = unsafe { &*(driver as *const Driver) };
    driver.seen.borrow_mut().push((None, Kernel::with(Kernel::irql)));
    if driver.clears_line {
        store(driver.card.at(INTX), 0);
    }
    1
}

impl Driver {
    fn new(k: &Kernel, clears_line: bool) -> Self {
        Self { card: Card::new(k), clears_line, seen: RefCell::default() }
    }

    fn connect(&self, lock: *mut usize) -> Result<IO_DISCONNECT_INTERRUPT_PARAMETERS, NTSTATUS> {
        let mut ConnectionContext = ptr::null_mut();
        let common = LineBased {
            PhysicalDeviceObject: PDO,
            InterruptObject: &raw mut ConnectionContext,
            ServiceRoutine: Some(on_message),
            ServiceContext: ptr::from_ref(self).expose_provenance(),
            SpinLock: lock,
            ..Default::default()
        };
        let parameters = MessageBased { common, FallBackServiceRoutine: Some(on_line) };
        let mut request = ConnectParameters { Version: CONNECT_MESSAGE_BASED, parameters };
        match nt!(IoConnectInterruptEx((&raw mut request).cast())) {
            STATUS_SUCCESS => Ok(IO_DISCONNECT_INTERRUPT_PARAMETERS {
                Version: request.Version,
                ConnectionContext,
            }),
            status => Err(status),
        }
    }

    /// Writes a register, and returns the interrupts since the last call.
    fn provoke(&self, k: &Kernel, register: usize, value: u32) -> Vec<(Option<u32>, u8)> {
        store(self.card.at(register), value);
        k.sleep(Duration::from_millis(1));
        self.seen.take()
    }
}

#[test]
fn each_message_arrives_at_its_irql_until_disconnected() {
    run(|k| {
        let driver = Driver::new(k, true);
        assert_eq!(driver.connect(ptr::null_mut()).err(), Some(STATUS_NOT_FOUND));
        let vectors = driver.card.slot.grant_messages(k, 8);
        let connection = driver.connect(ptr::null_mut()).unwrap();
        let table = k.read(connection.ConnectionContext.cast::<IO_INTERRUPT_MESSAGE_INFO>());
        assert_eq!((connection.Version, table.MessageCount), (CONNECT_MESSAGE_BASED, 3));
        assert!(driver.provoke(k, 0, 0).len() <= 1, "only one may have been pending");
        for (message, vector) in (0..).zip(vectors) {
            assert_eq!(driver.provoke(k, SEND_MESSAGE, message), [(Some(message), vector.irql)]);
        }
        nt!(IoDisconnectInterruptEx(&connection));
        assert_eq!(driver.provoke(k, SEND_MESSAGE, 0), []);
        nt!(MmUnmapIoSpace(driver.card.registers, BAR_SIZE));
        driver.card.slot.release_resources(k);
        k.unload_image(ImageId::HOST);
    });
}

#[test]
fn a_shared_lock_holds_back_every_message() {
    run(|k| {
        let driver = Driver::new(k, true);
        let highest = driver.card.slot.grant_messages(k, 3)[2].irql;
        let connection = driver.connect(pool()).unwrap();
        let table = k.read(connection.ConnectionContext.cast::<IO_INTERRUPT_MESSAGE_INFO>());
        let object = table.MessageInfo[0].InterruptObject;
        driver.provoke(k, 0, 0);
        let irql = nt!(KeAcquireInterruptSpinLock(object));
        assert_eq!((k.irql(), table.UnifiedIrql), (highest, highest));
        store(driver.card.at(SEND_MESSAGE), 1);
        k.stall(Duration::from_micros(50));
        assert_eq!(driver.seen.take(), []);
        nt!(KeReleaseInterruptSpinLock(object, irql));
        assert_eq!(driver.provoke(k, 0, 0), [(Some(1), highest)]);
    });
}

#[test]
fn the_line_is_the_fallback_and_is_shared() {
    run(|k| {
        let driver = Driver::new(k, true);
        let line = driver.card.slot.grant_line(k);
        let connection = driver.connect(ptr::null_mut()).unwrap();
        assert_eq!(connection.Version, CONNECT_LINE_BASED);
        assert_eq!(driver.provoke(k, INTX, 0), [(None, line.irql)]);
        assert_eq!(driver.provoke(k, INTX, 1), [(None, line.irql)]);
        nt!(IoDisconnectInterruptEx(&connection));
        assert_eq!(driver.provoke(k, INTX, 1), []);
    });
}

#[test]
fn misuse_of_interrupts_stops() {
    fn connected(
        body: fn(&Kernel, &Driver, IO_DISCONNECT_INTERRUPT_PARAMETERS),
    ) -> impl FnOnce(&Kernel) {
        move |k| {
            let driver = Driver::new(k, false);
            driver.card.slot.grant_line(k);
            body(k, &driver, driver.connect(ptr::null_mut()).unwrap());
        }
    }
    let storm = connected(|k, driver, _| _ = driver.provoke(k, INTX, 1));
    assert_stops(HARDWARE_INTERRUPT_STORM, "without clearing", storm);
    assert_violates("twice", connected(|_, driver, _| _ = driver.connect(ptr::null_mut())));
    let wrong_version = connected(|_, _, mut connection| {
        connection.Version = CONNECT_MESSAGE_BASED;
        nt!(IoDisconnectInterruptEx(&connection));
    });
    assert_stops(PNP_DETECTED_FATAL_ERROR, "another Version", wrong_version);
    let stopped = connected(|k, driver, _| {
        nt!(MmUnmapIoSpace(driver.card.registers, BAR_SIZE));
        driver.card.slot.release_resources(k);
    });
    assert_violates("still connected", stopped);
    assert_stops(DRIVER_VERIFIER_DMA_VIOLATION, "not its message", |k| {
        store(Card::new(k).at(SEND_MESSAGE), 0);
    });
}

#[test]
fn one_vector_can_be_connected_and_synchronized_with() {
    extern "win64" fn irql(_: usize) -> BOOLEAN {
        Kernel::with(Kernel::irql)
    }
    run(|k| {
        let (driver, mut object) = (Driver::new(k, true), ptr::null_mut());
        let line = driver.card.slot.grant_line(k);
        let mut connect = |InterruptMode| {
            let parameters = FullySpecified {
                PhysicalDeviceObject: PDO,
                InterruptObject: &raw mut object,
                ServiceRoutine: Some(on_line),
                ServiceContext: (&raw const driver).expose_provenance(),
                SynchronizeIrql: 12,
                Vector: line.vector,
                Irql: line.irql,
                InterruptMode,
                ..Default::default()
            };
            let mut request = ConnectParameters { Version: CONNECT_FULLY_SPECIFIED, parameters };
            nt!(IoConnectInterruptEx((&raw mut request).cast()))
        };
        assert_eq!([connect(Latched), connect(LevelSensitive)], [STATUS_NOT_FOUND, STATUS_SUCCESS]);
        assert_eq!(nt!(KeSynchronizeExecution(object, Some(irql), 0)), 12);
        assert_eq!(driver.provoke(k, INTX, 0), [(None, 12)]);
    });
}

#[test]
fn devices_can_advance_while_no_cpu_does() {
    let machine = machine();
    let card = finish(&machine, machine.spawn("start", Card::new)).unwrap();
    card.jobs.borrow_mut().push(Box::new(|host| host.set_intx(true)));
    let thread = machine.spawn("test", |_| ());
    assert_eq!([(); 2].map(|()| machine.advance_devices().unwrap()), [true, false]);
    assert!(card.slot.intx.get().is_some() && !thread.is_finished());
}
