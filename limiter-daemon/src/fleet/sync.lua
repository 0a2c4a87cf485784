-- Applies one batch of reports, once. wire.rs describes the fields.
-- KEYS: the lane's receipt, then a bucket for each report. ARGV: the batch's number, the reports.
local number, reports = tonumber(ARGV[1]), ARGV[2]
local stored = redis.call('MGET', unpack(KEYS))
local receipt = stored[1]
if receipt then
  local last = struct.unpack('<d', receipt)
  if last == number then return receipt elseif last > number then return '' end
end

local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local call, pack, read, min, max = redis.call, struct.pack, struct.unpack, math.min, math.max
local reply, offset = { pack('<d', number) }, 1

for index = 2, #KEYS do
  local rate, burst, spent, age, most_used, most_spare, asked, memory, waiting
  rate, burst, spent, age, most_used, most_spare, asked, memory, waiting, offset = read('<ddddddddI4', reports, offset)

  -- `spare` is refill that a full bucket had no room for. `full_at` is when it last had none.
  local used, at, spare, full_at, demand, last_rate = 0, now, most_spare, now, 0, rate
  local state = stored[index]
  if state and #state == 48 then used, at, spare, full_at, demand, last_rate = read('<dddddd', state) end
  -- A new rate counts from the report that brings it.
  local elapsed = max(now - at, 0)
  used = used - elapsed * last_rate
  if used <= 0 then used, spare, full_at = 0, min(spare - used, most_spare), now end
  demand = demand * math.exp(-elapsed / memory) + asked

  -- Had the report come at once, that refill would have replaced what it spent.
  local covered = max(min(spent, spare, (min(full_at, now) - now + age) * rate), 0)
  spare = spare - covered
  used = max(min(used + spent - covered, max(used, most_used)), 0)

  local granted = 0
  for _ = 1, waiting do
    local cost
    cost, offset = read('<I4', reports, offset)
    if used + cost <= burst + 1e-6 then used, granted = used + cost, granted + 1 end
  end

  local life = string.format('%d', min(used / rate + 2 * memory, 1e8) * 1000)
  call('SET', KEYS[index], pack('<dddddd', used, now, spare, full_at, demand, rate), 'PX', life)
  reply[index] = pack('<ddI4', used, demand, granted)
end

receipt = table.concat(reply)
call('SET', KEYS[1], receipt, 'EX', 600)
return receipt
