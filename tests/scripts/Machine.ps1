# A model of a Windows machine, in $Vm: its driver store, devices, Driver Verifier and programs. Its
# programs speak German, and take only the arguments that Microsoft documents.

$Certificate = [Security.Cryptography.X509Certificates.X509Certificate2]::new((Join-Path $Zip 'ribs-test.cer'))
$Card = 'PCI\VEN_15B3&DEV_6274\4&1'

# Makes a machine that is ready for installing, but for the $Facts.
function New-Machine([hashtable]$Facts = @{}) {
    # Always the same folder, as PowerShell compiles a script anew for each path.
    $drive = Join-Path $Scratch 'C'
    if ([IO.Directory]::Exists($drive)) { [IO.Directory]::Delete($drive, $true) }
    $global:Vm = @{
        Facts = @{ Build = 19041; Architecture = 'AMD64'; Is64BitShell = $true; Administrator = $true; SecureBoot = $false; TestSigning = $true; Now = Get-Date }
        Drive = $drive; Clock = 0; Boot = 1; BootedAt = 0; State = 'Running'; NextOem = 1
        Devices = [Collections.Generic.List[hashtable]]::new()
        Certificates = @{}; Journal = @(); Services = @{}; EventSources = @{}; CrashControl = @{}
        Signer = $Certificate; SignedByMicrosoft = $false; Answer = $null; Asked = 0
        # The version of ibbus.sys in memory, and the problem that a starting HCA gets.
        LoadedBus = $null; StartProblem = 0; Busy = $false; RegistrationNeedsRestart = $false
        # A device that cannot be enabled; whether removing one removes its children; drivers that never unload.
        Unwilling = ''; RemovesChildren = $false; Pinned = @('ndis.sys'); Unloads = 0
        TestSigningNext = $false; VerifierNext = $null; Verifier = $null; Unverified = @(); FailedAllocations = 7
        LinkUp = $true; Lossy = $false; Debugger = $false; Calls = [Collections.Generic.List[string]]::new()
        # The exit code and the output of `ribs selftest`.
        SelfTest = 0, (Format-SelfTest '')
        # Blocks that run before the steps of Guest.ps1 that they are named after, or as Windows starts.
        Before = @{}
    }
    foreach ($name in $Facts.Keys) { $Vm.Facts[$name] = $Facts[$name] }
    $null = [IO.Directory]::CreateDirectory((Get-MachinePath 'C:\Windows\INF'))
    [IO.File]::WriteAllText((Get-MachinePath 'C:\Windows\INF\oem0.inf'), "CatalogFile = other.cat`nProvider = `"Other`"", [Text.Encoding]::Unicode)
    [IO.File]::WriteAllText((Get-MachinePath 'C:\Windows\INF\setupapi.dev.log'), 'the log')
    (Add-Device 'PCI\VEN_8086&DEV_100E\3&1' 'PCI\VEN_8086&DEV_100E').Inf = 'oem0.inf'
}

function Format-SelfTest([string]$Verdict) {
    '<?xml version="1.0"?><testsuites><testsuite name="ribs selftest">' +
    "<testcase classname='adapter 0 port 1' name='send' time='0.250'>$Verdict</testcase>" +
    '<testcase classname="adapter 0 port 1" name="registered memory" time="0.000"><skipped message="a copy"/></testcase></testsuite></testsuites>'
}

function Get-MachinePath([string]$Path) { $Vm.Drive + $Path.Substring(2).Replace('\', '/') }

function Add-Device([string]$Instance, [string]$Id, [string]$Parent) {
    $device = @{
        Instance = $Instance; Id = $Id; Parent = $Parent; Present = $true; Inf = $null; Version = $null; Problem = 28
        Index = $Vm.Devices.Count; Sent = 0; Received = 0; Address = $null; Neighbours = @{}; Learned = @{}
    }
    $Vm.Devices.Add($device)
    $device
}

function Add-Card { Add-Device $Card 'PCI\VEN_15B3&DEV_6274' }

# With an SRP controller, both started.
function Add-IoUnit {
    (Add-Device 'RIBS\V1\UNIT' 'RIBS\IB_IOU' $Card).Problem = 0
    (Add-Device 'RIBS\V2\CONTROLLER' 'RIBS\C0100c609ep0108' 'RIBS\V1\UNIT').Problem = 0
}

function Get-Device([string]$Instance) { $Vm.Devices.Where({ $_.Instance -eq $Instance })[0] }

# A card's short ID is only among its compatible IDs.
function Get-HardwareId([hashtable]$Device) { if ($Device.Id -like 'PCI*') { "$($Device.Id)&REV_A0" } else { $Device.Id } }

function Get-Hca { $Vm.Devices.Where({ $_.Id -match '15B3|ribs_soft' }) }

function Get-Adapter { $Vm.Devices.Where({ $_.Id -eq 'RIBS\IPoIB' -and $_.Present -and $_.Problem -eq 0 }) }

function Get-Store {
    foreach ($path in [IO.Directory]::GetFiles((Get-MachinePath 'C:\Windows\INF'), 'oem*.inf')) {
        $text = [IO.File]::ReadAllText($path)
        if ($text -match '(?m)^DriverVer.*,([\d.]+)') { @{ Name = [IO.Path]::GetFileName($path); Text = $text; Version = $Matches[1] } }
    }
}

function Set-Driver([hashtable]$Device, $Package) {
    $Device.Inf, $Device.Version = $Package.Name, $Package.Version
    foreach ($match in [regex]::Matches($Package.Text, 'AddService = (\w+)')) {
        $Vm.Services[$match.Groups[1].Value] = $Vm.EventSources[$match.Groups[1].Value] = $true
    }
    if ($Device.Problem -ne 22) { Stop-Device $Device 28; Start-Device $Device }
}

function Stop-Device([hashtable]$Device, [int]$Problem) {
    $Device.Problem = $Problem
    $Device.Learned = @{}
    foreach ($child in $Vm.Devices.Where({ $_.Parent -eq $Device.Instance })) { $child.Present = $false; $child.Learned = @{} }
    if (-not @(Get-Hca).Where({ $_.Problem -eq 0 })) { $Vm.LoadedBus = $null; $Vm.Unloads++ }
}

function Start-Device([hashtable]$Device) {
    $short = $Vm.Verifier -and $Vm.Verifier.Flags -band 4 -and $Vm.Clock - $Vm.BootedAt -gt 60 * $Vm.Verifier.Delay
    $Device.Problem = if ($Device.Parent) { 0 } elseif ($short) { 10 } else { $Vm.StartProblem }
    if ($Device.Parent -or $Device.Problem) { return }
    if (-not $Vm.LoadedBus) { $Vm.LoadedBus = $Device.Version }
    foreach ($port in 1..$(if ($Device.Id -like 'root*') { 2 } else { 1 })) {
        $instance = "RIBS\IPOIB\$($Device.Index)&$port"
        if (-not $Vm.Devices.Where({ $_.Instance -eq $instance })) { $null = Add-Device $instance 'RIBS\IPoIB' $Device.Instance }
        $child = Get-Device $instance
        $child.Present = $true
        $best = Get-Store | Where-Object { $_.Text.Contains('RIBS\IPoIB') } | Sort-Object { [version]$_.Version } | Select-Object -Last 1
        if (-not $child.Inf -and $best) { Set-Driver $child $best }
    }
}

function Restart-Windows {
    $Vm.Boot++
    $Vm.Unloads = 0
    $Vm.BootedAt, $Vm.State = ($Vm.Clock + 20), 'Running'
    $Vm.Facts.TestSigning = $Vm.Facts.TestSigning -or $Vm.TestSigningNext
    $Vm.Verifier = $Vm.VerifierNext
    if ($Vm.Verifier -and $Vm.Verifier.OneBoot) { $Vm.VerifierNext = $null }
    if ($Vm.Verifier -and $Vm.Before['boot']) { & $Vm.Before['boot'] }
}

function Stop-Windows([uint32]$BugCheck) {
    $dump = [byte[]]::new(0x2000)
    [Text.Encoding]::ASCII.GetBytes('PAGEDU64').CopyTo($dump, 0)
    [BitConverter]::GetBytes($BugCheck).CopyTo($dump, 0x38)
    [BitConverter]::GetBytes([long]0x62).CopyTo($dump, 0x40)
    [BitConverter]::GetBytes([long]-1).CopyTo($dump, 0x58)
    if ($Vm.CrashControl['CrashDumpEnabled'] -eq 2) { [IO.File]::WriteAllBytes($Vm.CrashControl.DumpFile, $dump) }
    Restart-Windows
}

function Invoke-PnPUtilModel([string]$Verb, [string]$Subject, [string]$Flag) {
    switch ("$Verb $Flag".Trim()) {
        '/add-driver' { [IO.File]::Copy($Subject, (Get-MachinePath "C:\Windows\INF\oem$(($Vm.NextOem++)).inf")) }
        '/delete-driver /uninstall' {
            [IO.File]::Delete((Get-MachinePath "C:\Windows\INF\$Subject"))
            foreach ($device in $Vm.Devices.Where({ $_.Inf -eq $Subject })) { $device.Inf = $device.Version = $null; Stop-Device $device 28 }
        }
        '/remove-device' {
            Stop-Device (Get-Device $Subject) 28
            $null = $Vm.Devices.RemoveAll({ $args[0].Instance -eq $Subject -or ($Vm.RemovesChildren -and $args[0].Parent -eq $Subject) })
        }
        '/scan-devices' { }
        default { return 1, 'Falscher Parameter.' }
    }
    if ($Vm.Busy -and $Verb -eq '/remove-device') { 3010, 'Neustart erforderlich.' } else { 0, 'Erfolgreich.' }
}

function Invoke-VerifierModel([string[]]$Words) {
    switch -Regex ($Words -join '|') {
        '^/reset$' { $Vm.VerifierNext = $null; return 0, '' }
        '^/bootmode\|oneboot$' { $Vm.VerifierNext.OneBoot = $true; return 2, '' }
        '^/flags\|(0x\w+)(?:\|/faults\|\d+\|\|\|(\d+))?\|/driver\|(.+)$' {
            $flags = [int]$Matches[1] -bor $(if ($Matches[2]) { 4 } else { 0 })
            $Vm.VerifierNext = @{ Flags = $flags; Delay = [int]$Matches[2]; Drivers = $Matches[3].Split('|'); OneBoot = $false }
            return 2, 'Neustart erforderlich.'
        }
        '^/query$' {
            if (-not $Vm.Verifier) { return 0, 'Zurzeit werden keine Treiber geprueft.' }
            $modules = foreach ($driver in $Vm.Verifier.Drivers) {
                $unloads = if ($driver -in $Vm.Pinned) { 0 } else { $Vm.Unloads }
                "  MODUL: $driver (geladen: $($unloads + 1) / entladen: $($unloads + ($driver -in $Vm.Unverified)))"
            }
            return 0, ("Kennzeichen: 0x{0:x8}`r`n  Pool Allocations Failed Deliberately:  {1}`r`n{2}" -f $Vm.Verifier.Flags, $Vm.FailedAllocations, ($modules -join "`r`n"))
        }
    }
    1, 'Falscher Parameter.'
}

# Fails as a remote call does when the machine is not there.
function Assert-Reachable([int]$Seconds) {
    if ($Vm.State -eq 'Hung') { $Vm.Clock += $Seconds; throw [TimeoutException]::new("There was no answer within $Seconds s.") }
    if ($Vm.State -ne 'Running' -or $Vm.Clock -lt $Vm.BootedAt) { throw 'Connection refused' }
}

function Invoke-InMachine([string[]]$Words, [int]$Seconds) {
    Assert-Reachable $Seconds
    if ("$Words" -eq 'hostname.exe') { return 'test' }
    Assert-Equal $Words[0..5] 'powershell.exe', '-NoProfile', '-NonInteractive', '-ExecutionPolicy', 'Bypass', '-File'
    $arguments = @{}
    foreach ($word in $Words | Select-Object -Skip 7) { if ($word -like '-*') { $name = $word.Substring(1); $arguments[$name] = $true } else { $arguments[$name] = $word } }
    $hook = $Vm.Before[$arguments.Step + $(if ($arguments['LowResources']) { ' low' })]
    if ($hook) { & $hook; Assert-Reachable $Seconds }
    'A banner of the shell'
    & (Get-MachinePath $Words[6]) @arguments
    if ($Vm.State -eq 'Restarting') { Restart-Windows }
}

function Copy-Folder([string]$From, [string]$Into) { Microsoft.PowerShell.Management\Copy-Item -LiteralPath $From -Destination $Into -Recurse -Force }

function Invoke-SshModel([string]$Program, [string[]]$Words, [int]$Seconds) {
    Assert-Contains "$Words" '-o BatchMode=yes'
    try {
        if ($Program -eq 'ssh') { Assert-Equal $Words[-2] 'admin@vm'; return 0, ((Invoke-InMachine $Words[-1].Split(' ') $Seconds) -join "`r`n") }
        Assert-Reachable $Seconds
        Assert-Equal $Words[-3] '-r'
        $from, $into = $Words[-2, -1] | ForEach-Object { if ($_ -match '^admin@vm:(C:/.*)') { Get-MachinePath $Matches[1] } else { $_ } }
        Copy-Folder $from $into
        0, ''
    } catch [TimeoutException] { throw } catch { 255, $_.Exception.Message }
}

# Returns the exit code and the output.
function Invoke-ProgramModel([string]$Program, [string[]]$Words, [int]$Seconds) {
    $Vm.Calls.Add("$Program $Words")
    switch -Regex ("$Program $Words") {
        '^pnputil ' { return Invoke-PnPUtilModel @Words }
        '^verifier ' { return Invoke-VerifierModel $Words }
        '^(ssh|scp) ' { return Invoke-SshModel $Program $Words $Seconds }
        '^ribs selftest$' { return $Vm.SelfTest }
        '^sc delete \w+$' { if (-not $Vm.Services[$Words[1]]) { return 1060, '' }; $Vm.Services.Remove($Words[1]); return 0, '' }
        '^bcdedit /set testsigning on$' { $Vm.TestSigningNext = $true; return 0, '' }
        '^shutdown /r /t \d+$' { $Vm.State = 'Restarting'; return 0, '' }
        '^wevtutil epl ' { [IO.File]::WriteAllText($Words[2], $Words[1]); return 0, '' }
        '^kd -z ' { return 0, "Analysed $([IO.FileInfo]::new($Words[1]).Length) bytes: $Words $([IO.File]::ReadAllText($Words[-1]))" }
        '^(pwsh|powershell) .* -Command restore$' { $Vm.State = 'Running'; return 0, '' }
        '^(pwsh|powershell) .* -Command nmi$' { Stop-Windows 0x80; return 0, '' }
    }
    1, 'Unbekannter Befehl.'
}
