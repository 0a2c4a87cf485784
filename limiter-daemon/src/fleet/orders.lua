-- Merges a host's orders with the fleet's, and returns them all. orders.rs has the same rule.
-- KEYS: the orders, their version. ARGV: the seconds for which an order is kept, a new version, the orders.
local oldest, changed = (redis.call('TIME')[1] - ARGV[1]) * 1000, false
for index = 3, #ARGV, 2 do
  local subject, text = ARGV[index], ARGV[index + 1]
  local stored = redis.call('HGET', KEYS[1], subject)
  local new, old = cjson.decode(text), stored and cjson.decode(stored)
  if new.issued >= oldest and (not old or new.issued > old.issued or new.issued == old.issued and new['until'] > old['until']) then
    redis.call('HSET', KEYS[1], subject, text)
    changed = true
  end
end
local all = redis.call('HGETALL', KEYS[1])
if changed then
  for index = 1, #all, 2 do
    if cjson.decode(all[index + 1]).issued < oldest then redis.call('HDEL', KEYS[1], all[index]) end
  end
  redis.call('EXPIRE', KEYS[1], ARGV[1])
end
if changed or not redis.call('GET', KEYS[2]) then redis.call('SET', KEYS[2], ARGV[2], 'EX', ARGV[1]) end
return { redis.call('GET', KEYS[2]), all }
