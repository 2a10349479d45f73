//! A TAP device of the host's.

#![expect(unsafe_code, reason = "TAP devices are set up by ioctl")]

use std::{
    ffi::c_ulong,
    fs::File,
    io::{self, Write},
    mem,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::{fs::OpenOptionsExt, net::UnixDatagram},
    },
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use ribs_sim_base::buffers;
use rustix::{
    buffer::{Buffer, spare_capacity},
    io::Errno,
};

use super::writer::Writer;

const CLONE_DEVICE: &str = "/dev/net/tun";
const PRIVILEGES: &str = "run as root, or in namespaces of your own: unshare --map-root-user --net";

pub struct Tap {
    pub name: String,
    file: File,
}

impl Tap {
    /// Makes the device, which then ends with this value, or attaches to one that is there.
    pub fn open(name: &str) -> Result<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        ensure!(
            (1..libc::IFNAMSIZ).contains(&name.len()) && name.bytes().all(is_plain),
            "{name:?}: a device's name is 1 to 15 letters, digits, hyphens and underscores"
        );
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(CLONE_DEVICE);
        let file = file.with_context(|| format!("TAP devices need access to {CLONE_DEVICE}"))?;
        let tap = Self { name: name.into(), file };
        let mut request = tap.request();
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
        let made = ask(tap.file.as_fd(), libc::TUNSETIFF, &mut request);
        let made = made.map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) => anyhow!("that needs CAP_NET_ADMIN; {PRIVILEGES}"),
            Some(libc::EBUSY) => anyhow!("it is in use"),
            Some(libc::EINVAL) => anyhow!("another kind of device has that name"),
            _ => error.into(),
        });
        made.with_context(|| format!("cannot make the TAP device {name}"))?;
        Ok(tap)
    }

    /// The device must still be in the network namespace where it was opened.
    pub fn configure(&self, mac: [u8; 6], mtu: usize) -> Result<()> {
        let mut request = self.request();
        let mut address = libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: [0; 14] };
        address.sa_data[..mac.len()].copy_from_slice(&mac.map(u8::cast_signed));
        request.ifr_ifru.ifru_hwaddr = address;
        ask(self.file.as_fd(), libc::SIOCSIFHWADDR, &mut request)
            .with_context(|| format!("cannot set the MAC address of {}", self.name))?;
        request.ifr_ifru.ifru_mtu = mtu.try_into()?;
        ask(UnixDatagram::unbound()?.as_fd(), libc::SIOCSIFMTU, &mut request)
            .with_context(|| format!("cannot set the MTU of {} to {mtu}; {PRIVILEGES}", self.name))
    }

    pub fn set_carrier(&self, is_on: bool) -> io::Result<()> {
        let value = libc::c_int::from(is_on);
        // SAFETY: this request reads one int, which lives through the call.
        check(unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETCARRIER, &raw const value) })
    }

    /// The length of the next frame that the host has sent, if there is one.
    pub fn read(&self, buffer: impl Buffer<u8, Output = usize>) -> io::Result<Option<usize>> {
        match rustix::io::read(&self.file, buffer) {
            Err(Errno::WOULDBLOCK) => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    /// The same frame as a value.
    pub fn take(&self) -> io::Result<Option<Vec<u8>>> {
        let mut buffer = buffers::take(buffers::CAPACITY);
        let length = self.read(spare_capacity(&mut buffer))?;
        if length >= Some(buffers::LARGE) {
            return Ok(Some(buffer));
        }
        let frame = length.map(|_| buffer.clone());
        buffers::give_back(buffer);
        Ok(frame)
    }

    pub fn writer(self: &Arc<Self>) -> io::Result<Writer> {
        let tap = self.clone();
        Writer::new(move |frame| tap.write(frame))
    }

    /// The frame is lost if the device is down.
    pub fn write(&self, frame: &[u8]) -> io::Result<()> {
        match (&self.file).write(frame) {
            Err(error) if error.raw_os_error() != Some(libc::EIO) => Err(error),
            _ => Ok(()),
        }
    }

    fn request(&self) -> libc::ifreq {
        // SAFETY: an ifreq holds only integers and a pointer, for which zeros are valid.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        let name = self.name.bytes().map(u8::cast_signed);
        request.ifr_name.iter_mut().zip(name).for_each(|(to, from)| *to = from);
        request
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// `code` must be a request that touches nothing but its `ifreq`.
fn ask(descriptor: BorrowedFd<'_>, code: c_ulong, request: &mut libc::ifreq) -> io::Result<()> {
    // SAFETY: this module's requests are all of that kind, and `request` lives through the call.
    check(unsafe { libc::ioctl(descriptor.as_raw_fd(), code, &raw mut *request) })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
