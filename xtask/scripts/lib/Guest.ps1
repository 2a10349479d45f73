# One step of Invoke-RibsVerifier.ps1, in the virtual machine. The answer is one line of JSON in
# base 64, as neither exit codes nor code pages survive every remote shell.

[CmdletBinding()]
param(
    [Parameter(Mandatory)][string]$Step,
    # The host's time, in seconds since 1970.
    [long]$Now,
    [string]$Address,
    [string]$Peer,
    [switch]$LowResources
)

Set-StrictMode -Version 3
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
foreach ($part in 'Common', 'Exercise', 'Dump') { . (Join-Path $PSScriptRoot "$part.ps1") }

$Folder = Split-Path (Split-Path $PSScriptRoot)
$Report = Join-Path $Folder 'report'
$Dump = Join-Path (Get-WindowsFolder) 'MEMORY.DMP'
$Packages = @(Get-RibsPackage $Folder)
# The standard checks, of which DMA's are one; NDIS's; code integrity's; and low resources.
$Checks = 0x209BB -bor 0x200000 -bor 0x2000000
$LowResourcesCheck = 0x4
$FaultDelayMinutes = 2
# These load only for an I/O unit on the fabric, which may turn up at any time.
$StorageDrivers = [ordered]@{ 'ibiou.sys' = 'RIBS\IB_IOU'; 'ibsrp.sys' = 'RIBS\C*' }

# Those that must have loaded.
function Get-VerifiedDriver {
    'ibbus.sys', 'ibsoft.sys', 'ipoib.sys'
    if (Get-RibsHca $Packages | Where-Object HardwareId -ne $SoftwareHcaId) { 'mthca.sys' }
    $started = @(Get-RibsDevice $Packages | Where-Object { $_.Present -and -not $_.Problem })
    foreach ($driver in $StorageDrivers.Keys) { if ($started | Where-Object HardwareId -like $StorageDrivers[$driver]) { $driver } }
    # Failing its allocations would also cut the network that we are reached by.
    if (-not $LowResources) { 'ndis.sys' }
}

function Initialize-Machine {
    Get-ChildItem -LiteralPath $Report | Remove-Item -Force
    if (Test-Path -LiteralPath $Dump) { Remove-Item -LiteralPath $Dump -Force }
    # A kernel memory dump, kept however full the disk is, and then a restart.
    $settings = @{ CrashDumpEnabled = 2; DumpFile = "$Dump"; Overwrite = 1; AlwaysKeepMemoryDump = 1; AutoReboot = 1 }
    foreach ($name in $settings.Keys) { Set-CrashControl $name $settings[$name] }
    $windows = Get-WindowsFact
    "Windows build $($windows.Build)."
    # Under Secure Boot this cannot be done, and the install script says what to do.
    if (-not $windows.TestSigning -and -not $windows.SecureBoot) { (Invoke-Tool bcdedit ('/set', 'testsigning', 'on')).Output }
}

function Install-Driver {
    # A snapshot can bring back a time at which the certificate was not yet valid.
    $time = [datetimeoffset]::FromUnixTimeSeconds($Now).LocalDateTime
    if ((Get-WindowsFact).Now -lt $time.AddHours(-1)) { $null = Set-Date -Date $time }
    & (Join-Path (Split-Path $PSScriptRoot) 'Install-Ribs.ps1') -SoftwareHca -TrustCertificate 6>&1 | Tee-Object -Variable said
    if ($LASTEXITCODE -notin 0, $RestartNeeded) { throw ($said -join "`n") }
}

function Enable-Verifier {
    $options = @('/flags', ('0x{0:X}' -f $Checks))
    # 6 % of the allocations, with any tag and for any program.
    if ($LowResources) { $options += '/faults', '599', '', '', "$FaultDelayMinutes" }
    $drivers = @(Get-VerifiedDriver) + @($StorageDrivers.Keys) | Select-Object -Unique
    # With oneboot, a machine that crashes as it starts comes back and hands over the dump.
    foreach ($arguments in @('/reset'), ($options + '/driver' + $drivers), @('/bootmode', 'oneboot')) {
        # 2 asks for a restart.
        (Invoke-Tool verifier $arguments (0, 2)).Output
    }
}

# Loads and unloads. Goes by the numbers and file names, as the words around them may be translated.
function Get-LoadCount([string]$Query, [string]$Driver) {
    if ($Query -match "(?<![\w.-])$([regex]::Escape($Driver))\s*\(\D*(\d+)\D+(\d+)") { [int]$Matches[1], [int]$Matches[2] } else { 0, 0 }
}

function Assert-Verified {
    $query = (Invoke-Tool verifier '/query').Output
    $query
    $absent = foreach ($driver in Get-VerifiedDriver) {
        $loads, $unloads = Get-LoadCount $query $driver
        # One that is short of memory may have failed to start.
        if ($loads -eq 0 -or ($loads -le $unloads -and -not $LowResources)) { $driver }
    }
    if ($absent) { throw "verifier /query does not show these as loaded: $($absent -join ', ')." }
    $wanted = if ($LowResources) { $Checks -bor $LowResourcesCheck } else { $Checks }
    $flags = if ($query -match '0x([0-9a-f]{8})') { [Convert]::ToInt32($Matches[1], 16) } else { 0 }
    if (($flags -band $wanted) -ne $wanted) { throw ('verifier /query shows the checks 0x{0:X} as off.' -f ($wanted -band -bnot $flags)) }
    if ($LowResources -and $query -match '(?m)Failed Deliberately:\s*0\s*$') { throw 'Driver Verifier failed no allocation, so nothing was tested.' }
}

# Driver Verifier looks for a driver's leaks only as it unloads.
function Assert-Unloaded {
    $query = (Invoke-Tool verifier '/query').Output
    $stuck = Get-VerifiedDriver | Where-Object { $_ -ne 'ndis.sys' -and (Get-LoadCount $query $_)[1] -eq 0 }
    if ($stuck) { throw "These never unloaded, so their leaks were not looked for: $($stuck -join ', ')." }
}

function Test-Link {
    $adapters = @(Wait-Link $Packages 120)
    if ($Peer) { $adapters += Wait-Link $Packages 120 -Card }
    foreach ($adapter in $adapters) { "$($adapter.Name) is connected." }
}

# Leaves the JUnit XML in the answer, whatever the verdicts in it. A crash and wrong data, which no
# shortage excuses, are thrown as InvalidDataException.
function Invoke-SelfTest {
    $ran = Invoke-Program (Join-Path $Folder 'ribs.exe') 'selftest' 3600
    $ending = 'ribs selftest failed with {0} (0x{0:X8}): {1}' -f $ran.ExitCode, $ran.Output.Trim()
    if ($ran.ExitCode -notin 0..5) { throw [IO.InvalidDataException]::new($ending) }
    if ($ran.ExitCode -gt 1) { throw $ending }
    if ($ran.Output -notmatch '(?s)<testsuites>.*</testsuites>') { throw "ribs selftest gave no results: $($ran.Output)" }
    $answer.JUnit = $Matches[0]
    if ($answer.JUnit -match '[^"]*(data is wrong|bytes arrived)[^"]*') { throw [IO.InvalidDataException]::new("ribs selftest failed: $($Matches[0])") }
    # Besides a case that fails, that is an adapter that cannot be opened.
    if ($ran.ExitCode) { throw "ribs selftest failed. $($ran.Output.Replace($answer.JUnit, '') -replace '<\?xml.*?>')" }
}

function Test-Cycle {
    $patience = if ($LowResources) { 10 } else { 60 }
    if ($LowResources) { Start-Sleep -Seconds ([int][Math]::Max(0.0, 60 * $FaultDelayMinutes + 5 - (Get-SecondsSinceBoot))) }
    foreach ($what in 'adapters', 'HCAs') {
        "Disabling and enabling the $what."
        try {
            Invoke-Cycle $Packages ($what -eq 'adapters')
            Test-Traffic $Packages $patience $Address $Peer
            if ($LowResources) { Invoke-SelfTest }
        } catch {
            if (-not $LowResources -or $_.Exception -is [IO.InvalidDataException] -or $_.Exception -is [TimeoutException]) { throw }
            "A clean error, which is allowed: $($_.Exception.Message)"
        }
    }
}

# Gathers what it can: a machine in trouble may not give it all.
function Export-Report {
    $parts = [ordered]@{
        'MEMORY.DMP'       = { if (Test-Path -LiteralPath $Dump) { $null = Wait-Until 120 'It stays in use.' { Move-Item -LiteralPath $Dump $path -Force; $true } } }
        'windows.txt'      = { Get-WindowsFact | Out-String | Set-Content -LiteralPath $path -Encoding UTF8 }
        'devices.txt'      = { Get-RibsDevice $Packages | Format-List | Out-String -Width 200 | Set-Content -LiteralPath $path -Encoding UTF8 }
        'verifier.txt'     = { (Invoke-Tool verifier '/query').Output | Set-Content -LiteralPath $path -Encoding UTF8 }
        'setupapi.dev.log' = { Copy-Item -LiteralPath (Join-Path (Get-WindowsFolder) 'INF/setupapi.dev.log') $path }
        'System.evtx'      = { $null = Invoke-Tool wevtutil ('epl', 'System', $path, '/ow:true') }
        'Integrity.evtx'   = { $null = Invoke-Tool wevtutil ('epl', 'Microsoft-Windows-CodeIntegrity/Operational', $path, '/ow:true') }
    }
    foreach ($name in $parts.Keys) {
        $path = Join-Path $Report $name
        try { & $parts[$name] } catch { "There is no ${name}: $($_.Exception.Message)" }
    }
}

function Invoke-Step {
    switch ($Step) {
        'probe' { }
        'prepare' { Initialize-Machine }
        'restart' { $null = Invoke-Tool shutdown ('/r', '/t', '5') }
        'install' { Install-Driver }
        'enable' { Enable-Verifier }
        'links' { Test-Link }
        'verified' { Assert-Verified }
        'traffic' { Test-Traffic $Packages 60 $Address $Peer }
        'selftest' { Invoke-SelfTest }
        'cycle' { Test-Cycle }
        'unloaded' { Assert-Unloaded }
        'report' { Export-Report }
        'analyze' { Get-DumpAnalysis (Find-Debugger) (Join-Path $Report 'MEMORY.DMP') $Folder 3600 }
        default { throw "There is no step $Step." }
    }
}

$answer = @{ Boot = "$(Get-BootId)"; Failure = ''; JUnit = '' }
$lines = [Collections.Generic.List[string]]::new()
try {
    $null = [IO.Directory]::CreateDirectory($Report)
    Invoke-Step | ForEach-Object {
        $lines.Add("$_")
        # What a step said before it hung or crashed never reaches the host otherwise.
        [IO.File]::AppendAllText((Join-Path $Report 'steps.log'), (ConvertTo-PlainText "${Step}: $_`n"))
    }
} catch { $answer.Failure = "$($_.Exception.Message) " }
$answer.Output = $lines -join "`n"
$answer.HasDump = Test-Path -LiteralPath $Dump
'ribs-answer ' + [Convert]::ToBase64String([Text.Encoding]::UTF8.GetBytes((ConvertTo-Json $answer)))
