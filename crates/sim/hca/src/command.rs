//! The command register, and the firmware's queue of commands.

use std::{collections::VecDeque, time::Duration};

use ribs_infinihost::{
    cmd::{
        FROM_ANY_STATE, Hcr, MAILBOX_SIZE, MadIfcFlags, MadIfcModifier, MapEqModifier, NO_OUTPUT,
        Opcode, QpModifier, Status,
    },
    eq::{Eqe, EventType},
};
use ribs_sim_base::pci::Host;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    CommandFault, Hca,
    error::{Error, Result, error, require},
    firmware::Phase,
    icm,
};

pub(crate) const LOG_MAX_COMMANDS: u8 = 6;
/// How long the firmware takes to notice a command that completes by event.
const ACCEPT_TIME: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(crate) struct Commands {
    pub hcr: Hcr,
    /// When the firmware takes the command in the register, if it completes by event.
    accept_at: Option<Duration>,
    queue: VecDeque<Queued>,
}

#[derive(Clone, Copy)]
struct Queued {
    command: Hcr,
    /// When it completes.
    end: Duration,
    fault: Option<CommandFault>,
}

fn latency(opcode: Opcode) -> Duration {
    Duration::from_micros(match opcode {
        Opcode::INIT_HCA | Opcode::RUN_FW => 20_000,
        Opcode::CLOSE_HCA | Opcode::INIT_IB | Opcode::CLOSE_IB => 1_000,
        Opcode::MAP_FA | Opcode::MAP_ICM | Opcode::MAP_ICM_AUX | Opcode::UNMAP_ICM => 200,
        Opcode::MAD_IFC | Opcode::SYNC_TPT | Opcode::TO_RST_QP | Opcode::TO_ERR_QP => 80,
        _ => 30,
    })
}

fn mailbox(address: u64) -> Result<u64> {
    let aligned = address != 0 && address.is_multiple_of(MAILBOX_SIZE as u64);
    require!(aligned, Command(BAD_PARAMETER), "{address:#x} is not the address of a mailbox");
    Ok(address)
}

fn input<T: FromBytes + IntoBytes>(host: &mut dyn Host, command: &Hcr) -> Result<T> {
    icm::read(host, mailbox(command.in_param())?)
}

fn output(
    host: &mut dyn Host,
    command: &Hcr,
    value: &(impl IntoBytes + Immutable + ?Sized),
) -> Result {
    Ok(host.dma_write(mailbox(command.out_param())?, value.as_bytes())?)
}

/// For the commands that return a context unless told not to.
fn optional_output(
    host: &mut dyn Host,
    command: &Hcr,
    value: &(impl IntoBytes + Immutable),
) -> Result {
    if command.op_modifier() & NO_OUTPUT == 0 { output(host, command, value) } else { Ok(()) }
}

impl Hca {
    pub(crate) fn write_hcr(&mut self, offset: usize, word: &[u8]) -> Result {
        let Commands { hcr, accept_at, queue } = &mut self.commands;
        require!(
            !hcr.go(),
            Violation,
            "the command register was written while {:?} occupied it",
            hcr.opcode()
        );
        hcr.0[offset..][..4].copy_from_slice(word);
        if !hcr.go() {
            return Ok(());
        }
        require!(
            queue.len() < 1 << LOG_MAX_COMMANDS,
            Violation,
            "more commands are outstanding than QUERY_FW allows"
        );
        *self.probe.count().commands.entry(hcr.opcode()).or_default() += 1;
        let now = self.clock.now();
        let start = queue.back().map_or(now, |last| last.end.max(now));
        let (mut end, fault) =
            (start + latency(hcr.opcode()), self.probe.take_command_fault(hcr.opcode()));
        if let Some(CommandFault::Stall(delay)) = fault {
            end += delay;
        }
        queue.push_back(Queued { command: *hcr, end, fault });
        *accept_at = hcr.event().then_some(now + ACCEPT_TIME);
        Ok(())
    }

    pub(crate) fn command_deadline(&self) -> Option<Duration> {
        self.commands.accept_at.into_iter().chain(self.next_command().map(|next| next.end)).min()
    }

    fn next_command(&self) -> Option<Queued> {
        let stalled = self.probe.faults().stalled_command;
        let next = self.commands.queue.front().copied();
        next.filter(|it| {
            Some(it.command.opcode()) != stalled && it.fault != Some(CommandFault::Hang)
        })
    }

    pub(crate) fn run_commands(&mut self, host: &mut dyn Host) -> Result {
        let now = self.clock.now();
        if self.commands.accept_at.take_if(|time| *time <= now).is_some() {
            self.commands.hcr.set_go(false);
        }
        while let Some(Queued { command, fault, .. }) =
            self.next_command().filter(|it| it.end <= now)
        {
            self.commands.queue.pop_front();
            let (status, result) = match self.execute(host, &command, fault) {
                Ok(result) => (Status::OK, result),
                // These two are answers rather than complaints.
                Err(Error::Command(status @ (Status::LAM_NOT_PRESENT | Status::BAD_PACKET), _)) => {
                    (status, None)
                }
                Err(Error::Command(status, why)) => {
                    self.refuse(format_args!(
                        "{:?} failed with {status:?}: {why}",
                        command.opcode()
                    ));
                    (status, None)
                }
                Err(other) => return Err(other),
            };
            let result = result.unwrap_or(command.out_param());
            if command.event() {
                let event =
                    Eqe::ZERO.with_event_type(EventType::COMMAND).with_token(command.token());
                self.report(host, event.with_status(status).with_out_param(result))?;
            } else {
                self.commands.hcr =
                    command.with_go(false).with_status(status).with_out_param(result);
            }
        }
        Ok(())
    }

    /// Returns the immediate result, if the command has one.
    fn execute(
        &mut self,
        host: &mut dyn Host,
        command: &Hcr,
        fault: Option<CommandFault>,
    ) -> Result<Option<u64>> {
        let (opcode, number) = (command.opcode(), command.in_modifier());
        let failing = self.probe.faults().failing_command.filter(|fault| fault.0 == opcode);
        if let Some(CommandFault::Fail(status)) =
            fault.or(failing.map(|(_, status)| CommandFault::Fail(status)))
        {
            return Err(Error::Command(status, "a fault was injected".into()));
        }
        let phase = self.firmware.phase;
        let allowed = match opcode {
            Opcode::QUERY_FW | Opcode::NOP | Opcode::ENABLE_LAM | Opcode::DISABLE_LAM => true,
            Opcode::MAP_FA | Opcode::RUN_FW => phase == Phase::Boot,
            Opcode::UNMAP_FA => phase != Phase::Open,
            Opcode::SET_ICM_SIZE
            | Opcode::MAP_ICM_AUX
            | Opcode::UNMAP_ICM_AUX
            | Opcode::INIT_HCA => phase == Phase::Running,
            Opcode::QUERY_DEV_LIM | Opcode::QUERY_ADAPTER | Opcode::MAP_ICM | Opcode::UNMAP_ICM => {
                phase != Phase::Boot
            }
            _ => phase == Phase::Open,
        };
        require!(allowed, Command(BAD_SYSTEM_STATE), "{phase}");

        match opcode {
            Opcode::NOP => {}
            Opcode::ENABLE_LAM | Opcode::DISABLE_LAM => {
                return Err(error!(Command(LAM_NOT_PRESENT), ""));
            }
            Opcode::QUERY_FW => output(host, command, &self.query_fw())?,
            Opcode::QUERY_DEV_LIM => output(host, command, &self.config.limits)?,
            Opcode::QUERY_ADAPTER => output(host, command, &self.query_adapter())?,
            Opcode::MAP_FA | Opcode::MAP_ICM_AUX | Opcode::MAP_ICM => {
                self.map_pages(host, opcode, mailbox(command.in_param())?, number)?;
            }
            Opcode::RUN_FW => self.run_fw()?,
            Opcode::UNMAP_FA => self.unmap_fa(host)?,
            Opcode::SET_ICM_SIZE => return self.set_icm_size(command.in_param()).map(Some),
            Opcode::UNMAP_ICM_AUX => self.unmap_icm_aux(host)?,
            Opcode::UNMAP_ICM => self.memory.icm.unmap(command.in_param(), number)?,
            Opcode::INIT_HCA => self.init_hca(input(host, command)?)?,
            Opcode::CLOSE_HCA => self.close_hca(),
            Opcode::MGID_HASH => return Ok(Some(self.mgid_hash(input(host, command)?).into())),
            _ => self.execute_on_object(host, command)?,
        }
        Ok(None)
    }

    fn execute_on_object(&mut self, host: &mut dyn Host, command: &Hcr) -> Result {
        let (opcode, number) = (command.opcode(), command.in_modifier());
        let modifier = number.to_be_bytes();
        match opcode {
            Opcode::INIT_IB => self.init_ib(number, input(host, command)?),
            Opcode::CLOSE_IB => self.close_ib(number),
            Opcode::SET_IB => self.set_ib(number, input(host, command)?),
            Opcode::MAD_IFC => {
                let flags = MadIfcFlags::from_bits_retain(command.op_modifier());
                let response =
                    self.mad_ifc(MadIfcModifier(modifier), flags, &input(host, command)?)?;
                output(host, command, &response)
            }

            Opcode::SW2HW_MPT => {
                let mpt = input(host, command)?;
                self.memory.sw2hw_mpt(host, number, mpt, self.hca.init.lx_key_optimization())
            }
            Opcode::QUERY_MPT => {
                self.memory.query_mpt(host, number).and_then(|mpt| output(host, command, &mpt))
            }
            Opcode::HW2SW_MPT => self
                .memory
                .hw2sw_mpt(host, number)
                .and_then(|mpt| optional_output(host, command, &mpt)),
            Opcode::WRITE_MTT => self.memory.write_mtt(host, mailbox(command.in_param())?, number),
            Opcode::SYNC_TPT => {
                self.memory.sync_tpt();
                Ok(())
            }

            Opcode::MAP_EQ => self.map_eq(command.in_param(), MapEqModifier(modifier)),
            Opcode::SW2HW_EQ => input(host, command).and_then(|eq| self.sw2hw_eq(host, number, eq)),
            Opcode::QUERY_EQ => output(host, command, &self.query_eq(number)?),
            Opcode::HW2SW_EQ => {
                self.hw2sw_eq(host, number).and_then(|eq| optional_output(host, command, &eq))
            }

            Opcode::SW2HW_CQ => input(host, command).and_then(|cq| self.sw2hw_cq(host, number, cq)),
            Opcode::QUERY_CQ => output(host, command, &self.query_cq(number)?),
            Opcode::HW2SW_CQ => {
                self.hw2sw_cq(host, number).and_then(|cq| optional_output(host, command, &cq))
            }
            Opcode::RESIZE_CQ => {
                input(host, command).and_then(|cq| self.resize_cq(host, number, cq))
            }

            Opcode::SW2HW_SRQ => {
                input(host, command).and_then(|srq| self.sw2hw_srq(host, number, srq))
            }
            Opcode::QUERY_SRQ => output(host, command, &self.query_srq(number)?),
            Opcode::HW2SW_SRQ => {
                self.hw2sw_srq(host, number).and_then(|srq| optional_output(host, command, &srq))
            }
            Opcode::ARM_SRQ => self.arm_srq(number, command.in_param()),

            Opcode::CONF_SPECIAL_QP => self.conf_special_qp(command.op_modifier(), number),
            Opcode::QUERY_QP => output(host, command, &self.query_qp(number)?),
            Opcode::TO_RST_QP => {
                let params =
                    self.reset_qp(host, number, command.op_modifier() & FROM_ANY_STATE != 0)?;
                optional_output(host, command, &params)
            }
            Opcode::TO_ERR_QP => self.qp_to_error(host, number, |host| input(host, command)),
            Opcode::RST2INIT_QP => {
                input(host, command).and_then(|params| self.create_qp(host, number, &params))
            }
            Opcode::INIT2INIT_QP
            | Opcode::INIT2RTR_QP
            | Opcode::RTR2RTS_QP
            | Opcode::RTS2RTS_QP
            | Opcode::SQERR2RTS_QP
            | Opcode::RTS2SQD_QP
            | Opcode::SQD2SQD_QP
            | Opcode::SQD2RTS_QP => {
                let params = input(host, command)?;
                self.modify_qp(opcode, QpModifier(modifier), &params)
            }

            Opcode::READ_MGM => {
                self.read_mgm(host, number).and_then(|entry| output(host, command, &entry[..]))
            }
            Opcode::WRITE_MGM => self.write_mgm(host, number, mailbox(command.in_param())?),
            _ => Err(error!(Command(BAD_OPCODE), "there is no such command")),
        }
    }
}
