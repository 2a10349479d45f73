//! Which children an HCA has: on each port, an IPoIB adapter in the default partition, and one child
//! for each entry of the settings `Partitions` and `StaticChild`.

use alloc::string::String;
use core::{fmt, iter};

use ibbus::Guid;
use ribs_access::Child;
use ribs_wdm::{
    Passive, Result,
    pnp::{Children, Identity},
    registry::{self, Key},
    warn,
};
use ribs_wire::pkey;
use triomphe::Arc;

use crate::{lower::Socket, upper::PortChild};

/// The kind of bus that our children are on.
pub const GUID_BUS_TYPE_RIBS: Guid = Guid::from_u128(0x87dd9168_eb33_4065_89d3_3c0fc8ecf9b8);

fn add(passive: &Passive, name: &str, child: PortChild, children: &mut Children) -> Result {
    let PortChild { port, pkey, .. } = child;
    let partition = |label| {
        fmt::from_fn(move |f| match pkey {
            pkey::DEFAULT => Ok(()),
            _ => write!(f, "{label}{pkey:04X}"),
        })
    };
    let (instance, location) = (partition("&Pkey"), partition(", partition "));
    let description = if name == Child::IPOIB { "IP over InfiniBand" } else { name };
    let identity = Identity {
        bus: GUID_BUS_TYPE_RIBS,
        hardware_id: format_args!(r"{}\{name}", Child::ENUMERATOR),
        instance_id: format_args!("Port{port}{instance}"),
        description: format_args!("{description}"),
        location: format_args!("Port {port}{location}"),
        address: port.into(),
    };
    children.add(passive, identity, child)
}

/// A setting, as it was last read.
struct List {
    name: &'static str,
    text: Result<String>,
}

impl List {
    /// Windows scans a bus often, so this says whether the value has changed: only then are its
    /// faults logged.
    fn refresh(&mut self, key: &Key, tidy: fn(String) -> String) -> Result<bool> {
        let name = self.name;
        let text = key.string(name).map(|text| tidy(text.unwrap_or_default()));
        if text == self.text {
            return Ok(false);
        }
        match text {
            Ok(_) => {}
            Err(registry::WRONG_TYPE) => {
                warn!("{name} is ignored: it must be a REG_SZ, a REG_MULTI_SZ or a REG_DWORD");
            }
            Err(registry::TOO_LONG) => {
                warn!("{name} is ignored: it has more than {} bytes", registry::MAX_VALUE);
            }
            Err(status) => return Err(status),
        }
        self.text = text;
        Ok(true)
    }

    fn text(&self) -> &str {
        self.text.as_deref().unwrap_or_default()
    }

    fn refuse(&self, word: &str, fault: &dyn fmt::Display) {
        warn!("{}: \"{word:.48}\" is ignored: {fault}", self.name);
    }
}

/// The settings in an HCA's hardware key.
pub struct Settings {
    partitions: List,
    others: List,
}

impl Default for Settings {
    fn default() -> Self {
        let empty = |name| List { name, text: Ok(String::new()) };
        Self { partitions: empty("Partitions"), others: empty("StaticChild") }
    }
}

impl Settings {
    pub fn refresh(&mut self, key: &Key) -> Result {
        let Self { partitions, others } = self;
        if partitions.refresh(key, |text| text)? {
            _ = Child::of_partitions(partitions.text(), |word, fault| {
                partitions.refuse(word, fault)
            });
        }
        if others.refresh(key, Child::close_up_colons)? {
            _ = Child::of_static_list(others.text(), |word, fault| others.refuse(word, fault));
        }
        Ok(())
    }

    pub fn add_children(
        &self,
        passive: &Passive,
        socket: &Arc<Socket>,
        port_count: u16,
        children: &mut Children,
    ) -> Result {
        let adapters = Child::of_partitions(self.partitions.text(), |_, _| ());
        let others = Child::of_static_list(self.others.text(), |_, _| ());
        for Child { name, pkey } in iter::once(Child::DEFAULT).chain(adapters).chain(others) {
            for port in 1..=port_count {
                add(passive, name, PortChild { socket: socket.clone(), port, pkey }, children)?;
            }
        }
        Ok(())
    }
}
