# The test that runs in the virtual machine: links, traffic, and disabling and enabling.

$Burst = 100

# The network adapters of the software HCA, or those of the cards.
function Get-IpoibAdapter([object[]]$Packages, [switch]$Card) {
    $devices = @(Get-RibsDevice $Packages | Where-Object Present)
    $hcas = $devices | Where-Object { -not $_.IsChild -and ($_.HardwareId -ne $SoftwareHcaId) -eq $Card } | ForEach-Object { $_.Instance }
    $children = $devices | Where-Object { $_.IsChild -and $_.Parent -in $hcas } | ForEach-Object { $_.Instance }
    Get-NetAdapter | Where-Object { $_.PnPDeviceID -in $children } | Sort-Object PnPDeviceID
}

# Returns the connected adapters, once there are enough of them.
function Wait-Link([object[]]$Packages, [int]$Patience, [switch]$Card) {
    $needed, $owner = if ($Card) { 1, 'card' } else { 2, 'software HCA' }
    Wait-Until $Patience "The $owner's links did not come up." {
        $adapters = @(Get-IpoibAdapter $Packages -Card:$Card)
        $connected = @($adapters | Where-Object MediaConnectState -eq 1)
        if ($connected.Count -ge $needed) { return $connected }
        $problems = Get-RibsDevice $Packages | Where-Object { $_.Present -and $_.Problem } | ForEach-Object { Get-ProblemText $_ }
        throw "$($connected.Count) of its $($adapters.Count) adapters are connected. $problems"
    }
}

# The address lasts until Windows restarts.
function Set-AdapterAddress($Adapter, [string]$Address, [int]$Patience) {
    $interface = @{ InterfaceIndex = $Adapter.InterfaceIndex; AddressFamily = 'IPv4' }
    $null = Wait-Until $Patience "IPv4 is not bound to $($Adapter.Name)." { Set-NetIPInterface @interface -Dhcp Disabled; $true }
    Remove-NetIPAddress @interface -Confirm:$false -ErrorAction SilentlyContinue
    Remove-NetNeighbor @interface -Confirm:$false -ErrorAction SilentlyContinue
    $null = New-NetIPAddress @interface -IPAddress $Address -PrefixLength 24 -PolicyStore ActiveStore
}

# Throws unless both adapters count a burst of unicast packets while the block runs.
function Assert-Counted($From, $To, [scriptblock]$Block) {
    $read = { (Get-NetAdapterStatistics -Name $From.Name).SentUnicastPackets, (Get-NetAdapterStatistics -Name $To.Name).ReceivedUnicastPackets }
    $before = & $read
    & $Block
    Start-Sleep -Seconds 1
    $after = & $read
    $sent, $received = 0, 1 | ForEach-Object { [long]$after[$_] - [long]$before[$_] }
    $counts = "Of $Burst packets, $($From.Name) sent $sent and $($To.Name) received $received."
    if ($sent -lt $Burst -or $received -lt $Burst) { throw $counts }
    $counts
}

# Windows delivers to its own addresses without using an adapter. So each adapter gets a subnet of
# its own, and sends to an address there that nobody has, entered with the other adapter's MAC.
function Test-SoftwareTraffic([object[]]$Packages, [int]$Patience) {
    $pair = Wait-Link $Packages $Patience
    # Set aside for tests by RFC 2544.
    $subnets = '198.18.1', '198.18.2'
    foreach ($end in 0, 1) {
        Set-AdapterAddress $pair[$end] "$($subnets[$end]).1" $Patience
        $neighbour = @{ IPAddress = "$($subnets[$end]).2"; LinkLayerAddress = $pair[1 - $end].MacAddress; State = 'Permanent' }
        $null = New-NetNeighbor -InterfaceIndex $pair[$end].InterfaceIndex @neighbour -PolicyStore ActiveStore
    }
    foreach ($end in 0, 1) {
        $near, $far = $subnets[$end], $subnets[1 - $end]
        Wait-Until $Patience 'No traffic crosses the software HCA.' {
            # The driver learns where a MAC is from ARP, so the receiver is made to ask for someone.
            Send-Datagram "$far.1" "$far.3" 1
            Assert-Counted $pair[$end] $pair[1 - $end] { Send-Datagram "$near.1" "$near.2" $Burst }
        }
    }
}

function Test-CardTraffic([object[]]$Packages, [int]$Patience, [string]$Address, [string]$Peer) {
    $adapter = @(Wait-Link $Packages $Patience -Card)[0]
    Set-AdapterAddress $adapter $Address $Patience
    Wait-Until $Patience 'No traffic crosses the card.' {
        Assert-Counted $adapter $adapter {
            foreach ($each in 1..$Burst) { if (-not (Test-Echo $Peer)) { throw "$Peer did not answer ping $each." } }
        }
    }
}

function Test-Traffic([object[]]$Packages, [int]$Patience, [string]$Address, [string]$Peer) {
    Test-SoftwareTraffic $Packages $Patience
    if ($Peer) { Test-CardTraffic $Packages $Patience $Address $Peer }
}

# Disables and enables every adapter and I/O unit, or every HCA. A unit takes its controllers along.
function Invoke-Cycle([object[]]$Packages, [bool]$Adapters) {
    $devices = Get-RibsDevice $Packages | Where-Object { $_.Present -and $_.HardwareId -and $_.IsChild -eq $Adapters -and $_.Parent -notlike 'RIBS\*' }
    if (Restart-Device @($devices | ForEach-Object { $_.Instance })) { throw 'A device cannot be disabled without restarting Windows.' }
}
