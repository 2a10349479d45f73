//! INF files.

use ribs_package::{Error, inf::Inf};

use crate::{Target, text};

pub const TARGET: Target = Target { check, seeds };

/// Short, so that mutations of it run fast, and with the syntax that ours do not use.
const SMALL: &str = r#"[Version]
Signature="$Chicago$"
Class=Net
ClassGuid={4d36e972-e325-11ce-bfc1-08002be10318}
Provider=%P%
CatalogFile.NT=a.cat
PnpLockdown=1
DriverVer=1-2-2003,4.5
[SourceDisksNames]
1=d,,,.
[SourceDisksFiles]
a.sys=1
[DestinationDirs]
DefaultDestDir=13
[Manufacturer]
m=M,NTarm64,NTamd64.10.0...18362
[M.NTamd64.10.0...18362]
d=I,a\b,\
 c
[I]
CopyFiles=@a.sys
AddReg=R
BusType=-1
[I.Services]
AddService=s,2,S
[S]
ServiceType=1
StartType=3
ErrorControl=0x1
ServiceBinary=%13%\a.sys
[R]
HKR,,A,1,0a,FF
HKR,,B,0x10008,x,"y;""z"
HKR,K,,16
[Strings]
P="p"
"#;

fn seeds() -> Vec<Vec<u8>> {
    let shipped =
        [include_str!("../../../inf/ribs-hca.inf"), include_str!("../../../inf/ribs-ipoib.inf")];
    let files = shipped.into_iter().chain([SMALL]).map(Vec::from);
    files.chain(text::saved_otherwise(SMALL.as_bytes())).collect()
}

fn parse(bytes: &[u8]) -> Result<Inf, Error> {
    Inf::parse("x.inf".as_ref(), bytes)
}

fn check(input: &[u8]) -> bool {
    let (lenient, strict) = (parse(input), Inf::parse_strictly("x.inf".as_ref(), input));
    for error in [&lenient, &strict].into_iter().filter_map(|result| result.as_ref().err()) {
        text::check_refusal(input, &error.to_string(), error.line);
    }
    assert!(strict.is_err() || strict == lenient, "InfVerif's rules change what is read");
    let Ok(inf) = lenient else { return false };
    check_whole(&inf);
    check_written_again(&inf);
    if let Some(saved) = text::saved_otherwise(input) {
        assert_eq!(parse(&saved), Ok(inf));
    }
    true
}

fn check_whole(inf: &Inf) {
    assert!(!inf.models.is_empty());
    for file in inf.files().into_iter().chain([&*inf.catalog]) {
        let leaves_folder = file.contains(['/', '\\', ':']) || matches!(file, "" | "." | "..");
        assert!(!leaves_folder, "{file:?}");
    }
    for model in &inf.models {
        let services = &model.install.services;
        assert!(!model.ids.is_empty() && model.ids.iter().all(|id| !id.is_empty()));
        assert_eq!(services.iter().filter(|service| service.is_function_driver).count(), 1);
        assert!(services.iter().all(|service| model.install.files.contains(&service.binary)));
    }
}

/// A version and a string that have been read survive being written into another file.
fn check_written_again(inf: &Inf) {
    let quoted = inf.provider.replace('"', "\"\"").replace('%', "%%");
    let text = SMALL
        .replace("1-2-2003,4.5", &inf.driver_ver.to_string())
        .replace("P=\"p\"", &format!("P=\"{quoted}\""));
    let again = parse(text.as_bytes()).unwrap();
    assert_eq!((&again.provider, again.driver_ver), (&inf.provider, inf.driver_ver));
}
