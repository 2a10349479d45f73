# Takes the place of the zip's lib/System.ps1, and hides the cmdlets that only Windows has, so that
# the scripts act on Machine.ps1's model. Each cmdlet has only parameters that the real one has.

function Get-WindowsFact { $Vm.Facts.Clone() }
function Get-WindowsFolder { Get-MachinePath 'C:\Windows' }
function Get-Clock { $Vm.Clock }
function Get-SecondsSinceBoot { $Vm.Clock - $Vm.BootedAt }
function Get-BootId { "boot $($Vm.Boot)" }
function Set-CrashControl([string]$Name, $Value) { $Vm.CrashControl[$Name] = $Value }

function New-RootDevice([string]$Name, [string]$HardwareId, [guid]$Class) {
    Assert-Equal $Class '4d36e97d-e325-11ce-bfc1-08002be10318'
    $null = Add-Device "ROOT\$Name\$($Vm.Devices.Count)" $HardwareId
    $Vm.RegistrationNeedsRestart
}

function Set-DeviceDriver([string]$HardwareId, [string]$Inf) {
    $Vm.Calls.Add("update $HardwareId")
    if (-not $Vm.SignedByMicrosoft -and -not $Vm.Certificates["TrustedPublisher\$($Vm.Signer.Thumbprint)"]) { throw 'The publisher is not trusted.' }
    $package = Get-Store | Where-Object { $_.Text -ceq [IO.File]::ReadAllText($Inf) }
    foreach ($device in $Vm.Devices.Where({ $_.Present -and (Get-HardwareId $_) -eq $HardwareId })) { Set-Driver $device $package }
    $Vm.Busy
}

function Disable-Device([string]$Instance) {
    $Vm.Calls.Add("disable $Instance")
    if (-not $Vm.Busy) { Stop-Device (Get-Device $Instance) 22 }
    -not $Vm.Busy
}

function Enable-Device([string]$Instance) {
    if ($Instance -eq $Vm.Unwilling) { throw "Cannot enable $Instance." }
    Start-Device (Get-Device $Instance)
}

function Test-StoredCertificate([string]$Store, [string]$Thumbprint) { [bool]$Vm.Certificates["$Store\$Thumbprint"] }
function Add-StoredCertificate([string]$Store, $Certificate) { $Vm.Certificates["$Store\$($Certificate.Thumbprint)"] = $true }
function Remove-StoredCertificate([string]$Store, [string]$Thumbprint) { $Vm.Certificates.Remove("$Store\$Thumbprint") }
function Get-Journal { $Vm.Journal }
function Set-Journal([string[]]$Entries) { $Vm.Journal = $Entries }
function Remove-Journal { $Vm.Journal = @() }
function Remove-EventSource([string]$Name) { $Vm.EventSources.Remove($Name) }

function Send-Datagram([ipaddress]$From, [ipaddress]$To, [int]$Count) {
    $adapters = @(Get-Adapter)
    if ($adapters.Where({ $_.Address -eq "$To" })) { return }
    $source = $adapters.Where({ $_.Address -eq "$From" })[0]
    $other = $adapters.Where({ $_.Parent -eq $source.Parent -and $_.Index -ne $source.Index })[0]
    $mac = $source.Neighbours["$To"]
    if (-not $mac) {
        $other.Learned["MAC $($source.Index)"] = $true
    } elseif ($source.Learned[$mac]) {
        $source.Sent += $Count
        $other.Received += $Count - $Vm.Lossy
    }
}

function Test-Echo([ipaddress]$To) {
    $source = @(Get-Adapter).Where({ $_.Parent -eq $Card -and $_.Address -eq '192.0.2.2' })
    if (-not $source -or "$To" -ne '192.0.2.1') { return $false }
    $source[0].Sent++
    $source[0].Received++
    $true
}

function Find-Debugger { if ($Vm.Debugger -and $PSScriptRoot.StartsWith($Vm.Drive)) { 'kd.exe' } }

function Invoke-Program([string]$Path, [string[]]$Arguments, [int]$Seconds) {
    if ($Path -like '*ribs.exe' -and -not [IO.File]::Exists($Path)) { throw "Cannot start $Path." }
    $code, $text = Invoke-ProgramModel ([IO.Path]::GetFileNameWithoutExtension($Path)) $Arguments $Seconds
    @{ ExitCode = $code; Output = $text }
}

function Invoke-Limited([scriptblock]$Block, [object[]]$Arguments, [int]$Seconds) { & $Block @Arguments }

function Start-Sleep([int]$Seconds) { $Vm.Clock += $Seconds }

function Set-Date([Parameter()][datetime]$Date) { $Vm.Facts.Now = $Date }

function Read-Host([string]$Prompt) {
    $Vm.Asked++
    if ($null -eq $Vm.Answer) { throw 'PowerShell is in NonInteractive mode.' }
    $Vm.Answer
}

function Get-AuthenticodeSignature([Parameter()][string]$LiteralPath) {
    @{ SignerCertificate = $Vm.Signer; Status = if ($Vm.SignedByMicrosoft) { 'Valid' } else { 'UnknownError' } }
}

function Get-PnpDevice {
    foreach ($device in $Vm.Devices) {
        $hardware = Get-HardwareId $device
        $compatible = if ($hardware -ne $device.Id) { $device.Id }
        [pscustomobject]@{ InstanceId = $device.Instance; Present = $device.Present; HardwareID = @($hardware); CompatibleID = $compatible }
    }
}

function Get-PnpDeviceProperty([Parameter()][string]$InstanceId, [string[]]$KeyName) {
    $device = Get-Device $InstanceId
    $values = @{ Parent = $device.Parent; DriverInfPath = $device.Inf; DriverVersion = $device.Version; ProblemCode = $device.Problem; ProblemStatus = $null }
    if ($device.Problem -eq 10) { $values.ProblemStatus = [uint32]0xC000009AL }
    foreach ($key in $KeyName) {
        $property, $name = @{ KeyName = $key }, $key.Replace('DEVPKEY_Device_', '')
        if ($null -ne $values[$name]) { $property.Data = $values[$name] }
        [pscustomobject]$property
    }
}

function Get-NetAdapter {
    foreach ($device in @(Get-Adapter) + $Vm.Devices[0]) {
        $index = $device.Index
        [pscustomobject]@{
            Name = "Ethernet $index"; InterfaceIndex = $index; MacAddress = "MAC $index"; PnPDeviceID = $device.Instance
            MediaConnectState = if ($Vm.LinkUp -or $index -eq 0) { 1 } else { 2 }
        }
    }
}

function Get-NetAdapterStatistics([Parameter()][string]$Name) {
    $device = $Vm.Devices[[int]$Name.Split(' ')[1]]
    [pscustomobject]@{ SentUnicastPackets = [uint64]$device.Sent; ReceivedUnicastPackets = [uint64]$device.Received }
}

function Set-NetIPInterface([Parameter()][int]$InterfaceIndex, $AddressFamily, $Dhcp) { Assert-Contains $Vm.Devices[$InterfaceIndex].Id 'RIBS' }
function Remove-NetIPAddress([Parameter()][int]$InterfaceIndex, $AddressFamily, [switch]$Confirm) { $Vm.Devices[$InterfaceIndex].Address = $null }
function Remove-NetNeighbor([Parameter()][int]$InterfaceIndex, $AddressFamily, [switch]$Confirm) { $Vm.Devices[$InterfaceIndex].Neighbours.Clear() }

function New-NetIPAddress([Parameter()][int]$InterfaceIndex, $AddressFamily, $IPAddress, $PrefixLength, $PolicyStore) {
    if ($Vm.Devices[$InterfaceIndex].Address) { throw 'The object already exists.' }
    $Vm.Devices[$InterfaceIndex].Address = $IPAddress
}

function New-NetNeighbor([Parameter()][int]$InterfaceIndex, $IPAddress, $LinkLayerAddress, $State, $PolicyStore) {
    $Vm.Devices[$InterfaceIndex].Neighbours.Add($IPAddress, $LinkLayerAddress)
}

function Restore-VMSnapshot([Parameter()][string]$VMName, [string]$Name, [switch]$Confirm) {
    if ("$VMName $Name" -ne 'vm clean') { throw "Unable to find a snapshot named $Name." }
    $Vm.State = 'Off'
}

function Get-VM([Parameter()][string]$Name) { @{ State = $Vm.State } }
function Start-VM([Parameter()][string]$Name) { Restart-Windows }
function Debug-VM([Parameter()][string]$Name, [switch]$InjectNonMaskableInterrupt, [switch]$Force) { Stop-Windows 0x80 }
function New-PSSession([Parameter()][string]$VMName, [pscredential]$Credential) { Assert-Reachable $Seconds; 'session' }
function Remove-PSSession($Session) { Assert-Equal $Session 'session' }

function Invoke-Command([Parameter()][string]$VMName, [pscredential]$Credential, [scriptblock]$ScriptBlock, [object[]]$ArgumentList) {
    ${function:hostname.exe} = { Invoke-InMachine 'hostname.exe' $Seconds }
    ${function:powershell.exe} = { Invoke-InMachine (@('powershell.exe') + @($args | ForEach-Object { $_ })) $Seconds }
    & $ScriptBlock @ArgumentList
}

function Copy-Item([Parameter(Position = 0)]$Destination, $LiteralPath, $ToSession, $FromSession, [switch]$Recurse, [switch]$Force) {
    if ($ToSession) { $Destination = Get-MachinePath $Destination }
    if ($FromSession) { $LiteralPath = Get-MachinePath $LiteralPath }
    Copy-Folder $LiteralPath $Destination
}
