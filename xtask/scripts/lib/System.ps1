# The calls to .NET, the registry and Native.cs. Nothing here decides anything, and the tests put a
# stand-in in this file's place.

$JournalKey = 'HKEY_LOCAL_MACHINE\SOFTWARE\ribs'
$ControlKey = 'HKEY_LOCAL_MACHINE\SYSTEM\CurrentControlSet\Control'

function Import-Native {
    if (-not ('Ribs.Native' -as [type])) {
        Add-Type -TypeDefinition ([IO.File]::ReadAllText((Join-Path $PSScriptRoot 'Native.cs')))
    }
}

# Needs no administrator's rights.
function Get-WindowsFact {
    if ([Environment]::OSVersion.Platform -ne 'Win32NT') { throw 'This script runs on Windows only.' }
    Import-Native
    $user = [Security.Principal.WindowsPrincipal][Security.Principal.WindowsIdentity]::GetCurrent()
    @{
        Build         = [int](Get-CimInstance Win32_OperatingSystem).BuildNumber
        Architecture  = [Microsoft.Win32.Registry]::GetValue("$ControlKey\Session Manager\Environment", 'PROCESSOR_ARCHITECTURE', '')
        Is64BitShell  = [Environment]::Is64BitProcess
        Administrator = $user.IsInRole([Security.Principal.WindowsBuiltInRole]::Administrator)
        SecureBoot    = [Microsoft.Win32.Registry]::GetValue("$ControlKey\SecureBoot\State", 'UEFISecureBootEnabled', 0) -eq 1
        TestSigning   = [Ribs.Native]::TestSigning()
        Now           = [datetime]::Now
    }
}

function Get-WindowsFolder { $env:SystemRoot }

# Seconds on a clock that is never set.
function Get-Clock { [Diagnostics.Stopwatch]::GetTimestamp() / [Diagnostics.Stopwatch]::Frequency }

function Get-SecondsSinceBoot { ((Get-Date) - (Get-CimInstance Win32_OperatingSystem).LastBootUpTime).TotalSeconds }

# Changes at each boot, and unlike the boot time, only then: a volatile key holds it.
function Get-BootId {
    $key = [Microsoft.Win32.Registry]::LocalMachine.CreateSubKey(
        'SOFTWARE\ribs-verifier', [Microsoft.Win32.RegistryKeyPermissionCheck]::ReadWriteSubTree,
        [Microsoft.Win32.RegistryOptions]::Volatile)
    try {
        if (-not $key.GetValue('Boot')) { $key.SetValue('Boot', [guid]::NewGuid().ToString()) }
        $key.GetValue('Boot')
    } finally { $key.Dispose() }
}

function Set-CrashControl([string]$Name, $Value) {
    $kind = if ($Value -is [string]) { 'ExpandString' } else { 'DWord' }
    [Microsoft.Win32.Registry]::SetValue("$ControlKey\CrashControl", $Name, $Value, [Microsoft.Win32.RegistryValueKind]$kind)
}

# Returns whether Windows must restart.
function New-RootDevice([string]$Name, [string]$HardwareId, [guid]$Class) {
    Import-Native
    [Ribs.Native]::CreateRootDevice($Name, $HardwareId, $Class)
}

# Returns whether Windows must restart.
function Set-DeviceDriver([string]$HardwareId, [string]$Inf) {
    Import-Native
    [Ribs.Native]::ForceDriver($HardwareId, $Inf)
}

# Returns false if the device is in use. pnputil would then mark it as disabled from the next boot,
# and refuse to enable it before.
function Disable-Device([string]$Instance) {
    Import-Native
    [Ribs.Native]::DisableDevice($Instance)
}

function Enable-Device([string]$Instance) {
    Import-Native
    [Ribs.Native]::EnableDevice($Instance)
}

function Test-StoredCertificate([string]$Store, [string]$Thumbprint) {
    Test-Path -LiteralPath "Cert:\LocalMachine\$Store\$Thumbprint"
}

function Add-StoredCertificate([string]$Store, [Security.Cryptography.X509Certificates.X509Certificate2]$Certificate) {
    $opened = [Security.Cryptography.X509Certificates.X509Store]::new($Store, 'LocalMachine')
    $opened.Open('ReadWrite')
    try { $opened.Add($Certificate) } finally { $opened.Close() }
}

function Remove-StoredCertificate([string]$Store, [string]$Thumbprint) {
    Remove-Item -LiteralPath "Cert:\LocalMachine\$Store\$Thumbprint"
}

# The certificates that installation added, each as STORE\THUMBPRINT.
function Get-Journal { [Microsoft.Win32.Registry]::GetValue($JournalKey, 'Certificates', $null) | Where-Object { $_ } }

function Set-Journal([string[]]$Entries) { [Microsoft.Win32.Registry]::SetValue($JournalKey, 'Certificates', $Entries) }

function Remove-Journal { [Microsoft.Win32.Registry]::LocalMachine.DeleteSubKey('SOFTWARE\ribs', $false) }

function Remove-EventSource([string]$Name) {
    [Microsoft.Win32.Registry]::LocalMachine.DeleteSubKeyTree("SYSTEM\CurrentControlSet\Services\EventLog\System\$Name", $false)
}

# Sends to the discard port.
function Send-Datagram([ipaddress]$From, [ipaddress]$To, [int]$Count) {
    $socket = [Net.Sockets.UdpClient]::new([Net.IPEndPoint]::new($From, 0))
    try {
        $bytes = [byte[]]::new(1000)
        foreach ($each in 1..$Count) { $null = $socket.Send($bytes, $bytes.Length, [Net.IPEndPoint]::new($To, 9)) }
    } finally { $socket.Dispose() }
}

function Test-Echo([ipaddress]$To) {
    $ping = [Net.NetworkInformation.Ping]::new()
    try { $ping.Send($To, 2000, [byte[]]::new(1000)).Status -eq 'Success' } finally { $ping.Dispose() }
}

# The debugger of the Debugging Tools for Windows, if it is on the path or in its usual place.
function Find-Debugger {
    $places = 'kd.exe', "${env:ProgramFiles(x86)}\Windows Kits\10\Debuggers\x64\kd.exe"
    Get-Command $places -CommandType Application -ErrorAction Ignore | Select-Object -First 1 -ExpandProperty Path
}

# Returns ExitCode and Output, or throws a TimeoutException. PowerShell 5.1's own way of running a
# program drops empty arguments, mangles quotes, takes standard error for failure and has no limit.
function Invoke-Program([string]$Path, [string[]]$Arguments, [int]$Seconds) {
    $quoted = foreach ($word in $Arguments) {
        if ($word -match '^[^\s"]+$') { $word } else { '"' + ($word -replace '(\\*)"', '$1$1\"' -replace '(\\+)$', '$1$1') + '"' }
    }
    $start = [Diagnostics.ProcessStartInfo]::new($Path, ($quoted -join ' '))
    $start.WorkingDirectory = (Get-Location -PSProvider FileSystem).ProviderPath
    $start.UseShellExecute = $false
    $start.RedirectStandardInput = $start.RedirectStandardOutput = $start.RedirectStandardError = $true
    try { $process = [Diagnostics.Process]::Start($start) } catch { throw "Cannot start ${Path}: $($_.Exception.GetBaseException().Message)" }
    try {
        $process.StandardInput.Close()
        $streams = $process.StandardOutput.ReadToEndAsync(), $process.StandardError.ReadToEndAsync()
        if (-not $process.WaitForExit($Seconds * 1000)) {
            $process.Kill()
            throw [TimeoutException]::new("$Path did not finish within $Seconds s.")
        }
        # What it left running may hold the pipes open.
        $texts = foreach ($stream in $streams) { if ($stream.Wait(10000)) { $stream.Result } }
        @{ ExitCode = $process.ExitCode; Output = ($texts -join '').Replace("`0", '') }
    } finally { $process.Dispose() }
}

# Runs the block in another process, which can be given up on. Throws a TimeoutException then.
function Invoke-Limited([scriptblock]$Block, [object[]]$Arguments, [int]$Seconds) {
    $job = Start-Job -ScriptBlock $Block -ArgumentList $Arguments
    try {
        if (-not (Wait-Job $job -Timeout $Seconds)) { throw [TimeoutException]::new("There was no answer within $Seconds s.") }
        Receive-Job $job -ErrorAction Stop
    } finally { Remove-Job $job -Force }
}
