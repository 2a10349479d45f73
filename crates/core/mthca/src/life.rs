//! Bringing the card into service, and taking it out again.

use ibbus::{Passive, verbs::HcaAttributes};
use ribs_infinihost::query::FirmwareVersion;
use triomphe::Arc;

use crate::{
    Device, Error, Platform, Result,
    card::Card,
    chip::{Chip, Lasting},
    pci::{self, Model},
    revocation::Revocations,
    self_test, shared,
};

/// A card that has been started. It does DMA until it fails, or until [`Self::stop`].
#[must_use]
pub struct Life<P: Platform> {
    pub card: Arc<Card<P>>,
    connection: Option<P::Connection>,
    revoker: Option<P::Thread>,
}

impl<P: Platform> Life<P> {
    /// Resets the card, brings it up and tests it. Any earlier life must have been stopped, and if
    /// there was one, the card is reported restored.
    pub fn start(device: &Device<P>, passive: &Passive, lasting: &Arc<Lasting<P>>) -> Result<Self> {
        let model = pci::identify(&*device.platform)?;
        let chip = shared(Chip::new(device.platform.clone(), lasting.clone())?)?;
        let started = Card::start(chip.clone(), passive, &model).and_then(|card| {
            let mut life = Self { card, connection: None, revoker: None };
            match life.test(passive).and_then(|()| life.serve(device, &model)) {
                Ok(()) => Ok(life),
                Err(error) => {
                    life.stop(device, passive);
                    Err(error)
                }
            }
        });
        // The step that failed may only have run into the cause.
        started.map_err(|error| match (pci::identify(&*device.platform), error) {
            (Err(gone), _) => gone,
            (_, Error::Status(ibbus::Status::LOST)) => match chip.cause() {
                Some(Error::NoInterrupt(delivery)) => Error::InterruptTest(delivery),
                cause => cause.unwrap_or(error),
            },
            _ => error,
        })
    }

    /// Stops the card, whatever state it is in, and reports it lost unless it was already.
    pub fn stop(self, device: &Device<P>, passive: &Passive) {
        self.card.stop(passive, self.connection);
        self.card.revocations.close();
        drop(self.revoker);
        device.set_card(None);
    }

    #[inline(never)]
    fn test(&mut self, passive: &Passive) -> Result {
        let card = &self.card;
        card.control(passive, |transaction| transaction.connect_events(&mut self.connection))?;
        self_test::interrupts(card, passive)?;
        self_test::doorbells(card, passive)?;
        let card = card.clone();
        self.revoker = Some(P::spawn(passive, move |passive| Revocations::serve(&card, passive))?);
        Ok(())
    }

    #[inline(never)]
    fn serve(&self, device: &Device<P>, model: &Model) -> Result {
        let restored = device.set_card(Some(self.card.clone()));
        self.card.chip.enter_service(restored)?;
        let HcaAttributes { node_guid, firmware: [major, minor, subminor], ports, .. } =
            self.card.limits.attributes;
        let firmware = FirmwareVersion(major, minor, subminor);
        if firmware < model.last_firmware && !restored {
            log::warn!(
                "firmware {firmware} is old: {} is the last for this card",
                model.last_firmware
            );
        }
        log::info!(
            "{} {node_guid:#018x} is up: firmware {firmware}, {ports} port{}, {}",
            model.name,
            if ports == 1 { "" } else { "s" },
            if device.platform.messages() == 0 { "INTx" } else { "MSI-X" },
        );
        Ok(())
    }
}
